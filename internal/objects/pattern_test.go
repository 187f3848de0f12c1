package objects

import (
	"regexp/syntax"
	"testing"
)

// What is accepted compiles, and to no more than twice the estimate.
func FuzzCheckPattern(f *testing.F) {
	for _, seed := range []string{"", "/a(/|$)(.*)", "a{999}", ".{1000}.{1000}", "((a*){9,}|b){90}", "(?i)(){0,300}", "(?!a)", "a)|(b"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, expression string) {
		if CheckPattern(expression) != nil {
			return
		}
		parsed, err := syntax.Parse(expression, syntax.Perl)
		if err != nil {
			t.Fatal(err)
		}
		const ends = 2 // Every program can fail and match.
		if program, err := syntax.Compile(parsed.Simplify()); err != nil || len(program.Inst) > 2*steps(parsed)+ends {
			t.Errorf("%q is estimated at %d steps, and compiles to %v (%v)", expression, steps(parsed), program, err)
		}
	})
}
