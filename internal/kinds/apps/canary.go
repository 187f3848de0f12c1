package apps

import (
	"fmt"
	"strconv"
	"strings"
	"time"

	appsv1 "k8s.io/api/apps/v1"

	"github.com/wherry-k8s/wherry/internal/names"
)

const (
	defaultCanarySteps = "10,50"
	defaultCanaryHold  = time.Minute
	maxCanarySteps     = 10
)

// Canary is how a Deployment asks for its rollouts to be judged.
type Canary struct {
	// Steps are percentages of the traffic, in rising order. With none, there is no canary.
	Steps []int
	Hold  time.Duration
}

// CanaryOf reads a Deployment's annotations. A value that cannot be read gives an error
// along with the default, since whoever wrote it wanted their releases judged.
func CanaryOf(annotations map[string]string) (c Canary, err error) {
	text := strings.TrimSpace(annotations[names.Canary])
	switch {
	case text == "true", (text == "" || text == "false") && annotations[names.CanaryOnce] == "true":
		text = defaultCanarySteps
	case text == "", text == "false":
		return Canary{}, nil
	}
	if c.Steps = parseSteps(text); c.Steps == nil {
		c.Steps = parseSteps(defaultCanarySteps)
		err = fmt.Errorf(`%s must be "true", "false", or up to %d rising percentages from 1 to 99; %q is used`,
			names.Canary, maxCanarySteps, defaultCanarySteps)
	}
	c.Hold = defaultCanaryHold
	if text, given := annotations[names.CanaryHold]; given {
		if hold, holdErr := time.ParseDuration(strings.TrimSpace(text)); holdErr == nil && hold > 0 {
			c.Hold = hold
		} else {
			err = fmt.Errorf(`%s must be a time such as "30s" or "5m"; one minute is used`, names.CanaryHold)
		}
	}
	return c, err
}

// parseSteps returns nil for text that is no list of steps. A last step of 100 is the end that every rollout has.
func parseSteps(text string) (steps []int) {
	last := 0
	for field := range strings.SplitSeq(text, ",") {
		step, err := strconv.Atoi(strings.TrimSuffix(strings.TrimSpace(field), "%"))
		if err != nil || step <= last || step > 100 || step < 100 && len(steps) == maxCanarySteps {
			return nil
		}
		last = step
		if step < 100 {
			steps = append(steps, step)
		}
	}
	return steps
}

func canaryWarnings(d *appsv1.Deployment) (warnings []string) {
	c, err := CanaryOf(d.Annotations)
	if err != nil {
		warnings = append(warnings, "metadata.annotations: "+err.Error())
	}
	if len(c.Steps) > 0 && d.Spec.Strategy.RollingUpdate == nil {
		warnings = append(warnings, "spec.strategy.type: Recreate never runs two revisions at once, so there is no canary")
	}
	return warnings
}
