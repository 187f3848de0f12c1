package apps

import (
	"testing"

	"github.com/wherry-k8s/wherry/internal/names"
)

// FuzzCanaryOf checks that whatever asks for a canary gets one that can be carried out.
func FuzzCanaryOf(f *testing.F) {
	for _, steps := range []string{"true", "false", "10,50", " 5% , 100", "100", "50,10", "0", "1,2,3,4,5,6,7,8,9,10,11"} {
		f.Add(steps, "30s")
	}
	f.Add("10", "-1s")
	f.Fuzz(func(t *testing.T, steps, hold string) {
		c, err := CanaryOf(map[string]string{names.Canary: steps, names.CanaryHold: hold})
		if len(c.Steps) > maxCanarySteps || len(c.Steps) > 0 && c.Hold <= 0 || len(c.Steps) == 0 && err != nil {
			t.Fatalf("got %+v, %v", c, err)
		}
		last := 0
		for _, step := range c.Steps {
			if step <= last || step >= 100 {
				t.Fatalf("the steps are %v", c.Steps)
			}
			last = step
		}
	})
}
