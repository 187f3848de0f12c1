package objects

import (
	"errors"
	"fmt"
	"regexp/syntax"
)

const (
	// MaxPattern bounds the length of a route's regular expression.
	MaxPattern = 2048
	// maxSteps bounds the size of its program, and so its memory and its work for each byte of a request.
	maxSteps = 1000
)

// CheckPattern refuses a regular expression that the edge would not match. It compiles
// nothing, since two kilobytes of repetitions can come to 300,000 steps. An error lacks its subject.
func CheckPattern(expression string) error {
	tooLarge := errors.New("is too large a regular expression")
	if len(expression) > MaxPattern {
		return tooLarge
	}
	parsed, err := syntax.Parse(expression, syntax.Perl)
	if invalid := new(syntax.Error); errors.As(err, &invalid) {
		return fmt.Errorf("is no RE2 regular expression (%s)", invalid.Code)
	}
	if steps(parsed) > maxSteps {
		return tooLarge
	}
	return nil
}

// steps estimates the instructions that an expression compiles to.
func steps(re *syntax.Regexp) int {
	inner := 0
	for _, sub := range re.Sub {
		inner += steps(sub)
	}
	switch re.Op {
	case syntax.OpLiteral:
		return len(re.Rune)
	case syntax.OpConcat:
		return inner
	case syntax.OpRepeat: // a{2,5} is five copies, of which three are optional.
		copies := max(re.Min, re.Max, 1)
		return inner*copies + max(copies-re.Min, 1)
	default:
		return inner + max(len(re.Sub), 1)
	}
}
