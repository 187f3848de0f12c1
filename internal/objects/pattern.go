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
	// maxTotalSteps bounds the programs of one Ingress or route together.
	maxTotalSteps = 100_000
)

// CheckPattern refuses a regular expression that the edge would not match. It compiles
// nothing, since two kilobytes of repetitions can come to 300,000 steps. An error lacks its subject.
func CheckPattern(expression string) error { return new(Patterns).Add(expression) }

// Patterns counts the regular expressions of one Ingress or route.
type Patterns struct{ steps int }

// Add is CheckPattern, and also refuses an expression for which those before it have left no room.
func (p *Patterns) Add(expression string) error {
	tooLarge := errors.New("is too large a regular expression")
	if len(expression) > MaxPattern {
		return tooLarge
	}
	parsed, err := syntax.Parse(expression, syntax.Perl)
	if invalid := new(syntax.Error); errors.As(err, &invalid) {
		return fmt.Errorf("is no RE2 regular expression (%s)", invalid.Code)
	}
	more := steps(parsed)
	if more > maxSteps {
		return tooLarge
	}
	if p.steps+more > maxTotalSteps {
		return fmt.Errorf("takes the regular expressions past %d steps in all", maxTotalSteps)
	}
	p.steps += more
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
