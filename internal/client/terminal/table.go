package terminal

import (
	"slices"
	"strings"
	"unicode/utf8"
)

// Text returns a line of one colour.
func Text(colour Colour, text string) Line { return Line{{colour, text}} }

func (l Line) width() (columns int) {
	for _, span := range l {
		columns += utf8.RuneCountInString(Plain(span.Text))
	}
	return columns
}

// Table lines up rows of cells, under headings if there are any. It leaves out a column whose cells are all empty.
func Table(headings []string, rows [][]Line) (lines []Line) {
	if len(rows) == 0 {
		return nil
	}
	widths := make([]int, len(rows[0]))
	for _, row := range rows {
		for i, cell := range row {
			widths[i] = max(widths[i], cell.width())
		}
	}
	if headings != nil {
		top := make([]Line, len(headings))
		for i, heading := range headings {
			top[i] = Text(Faint, heading)
			if widths[i] > 0 {
				widths[i] = max(widths[i], len(heading))
			}
		}
		rows = slices.Insert(rows, 0, top)
	}
	for _, row := range rows {
		var line Line
		for i, cell := range row {
			if widths[i] > 0 {
				line = append(append(line, cell...), Span{Text: strings.Repeat(" ", widths[i]-cell.width()+2)})
			}
		}
		lines = append(lines, line)
	}
	return lines
}
