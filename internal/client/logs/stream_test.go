package logs

import (
	"errors"
	"io"
	"strings"
	"testing"
	"testing/iotest"
)

const stamp = "2026-01-02T03:04:05.000000006Z "

func texts(log io.Reader) (all []string, err error) {
	for line, err := range parse(log) {
		if err != nil {
			return all, err
		}
		all = append(all, line.Text)
	}
	return all, nil
}

func TestParse(t *testing.T) {
	long := strings.Repeat("x", 2*maxLine)
	log := stamp + "a b\r\n" + stamp + "\nunable to retrieve container logs\n" + stamp + long + "\n" + stamp + "end"
	got, err := texts(strings.NewReader(log))
	if err != nil || len(got) != 6 || strings.Join(got[:2], "|") != "a b|" || strings.Join(got[2:5], "") != long || got[5] != "end" {
		t.Errorf("got %d lines, %.20q, %v", len(got), got, err)
	}
	broken := errors.New("broken")
	got, err = texts(io.MultiReader(strings.NewReader(stamp+"whole\n"+stamp+"ha"), iotest.ErrReader(broken)))
	if !errors.Is(err, broken) || len(got) != 1 {
		t.Errorf("a stream that breaks gives %q, %v", got, err)
	}
}

// FuzzParse checks that a line's text comes back as it was, whatever precedes it.
func FuzzParse(f *testing.F) {
	f.Add("no time", "two words \x1b[2J")
	f.Add(stamp, stamp)
	f.Fuzz(func(t *testing.T, before, text string) {
		text = strings.NewReplacer("\n", "", "\r", "").Replace(text)
		got, err := texts(strings.NewReader(before + "\n" + stamp + text + "\n"))
		if len(text) < maxLine/2 && (err != nil || len(got) == 0 || got[len(got)-1] != text) {
			t.Errorf("%q became %q, %v", text, got, err)
		}
	})
}
