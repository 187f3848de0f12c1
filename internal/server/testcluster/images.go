package testcluster

import (
	"fmt"
	"strconv"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/wherry-k8s/wherry/internal/node/simulated"
)

// ParseImages returns the rule for some words of the form NAME=BEHAVIOUR.
func ParseImages(words []string) (simulated.Rule, error) {
	type parsed struct {
		simulated.Behaviour
		chosen bool // it replaces the default
	}
	images := map[string]parsed{}
	for _, word := range words {
		name, parts, _ := strings.Cut(word, "=")
		if _, repeated := images[name]; repeated || name == "" {
			return nil, fmt.Errorf("%q: name each image once, as NAME=BEHAVIOUR", word)
		}
		var p parsed
		for part := range strings.SplitSeq(parts, ",") {
			delay, understood := readBehaviour(&p.Behaviour, part)
			if !understood || p.chosen && !delay {
				return nil, fmt.Errorf("%q: a behaviour is one of run, stay-unready, fail-to-pull and exit:CODE[:AFTER], "+
					"or ready-after:TIME or stop-after:TIME, with commas between", word)
			}
			p.chosen = p.chosen || !delay
		}
		images[name] = p
	}
	return func(pod *corev1.Pod, container *corev1.Container) simulated.Behaviour {
		p := images[container.Image]
		if !p.chosen {
			p.Exit = simulated.Default(pod, container).Exit
		}
		return p.Behaviour
	}, nil
}

// readBehaviour adds one part to b, and reports whether that is a mere delay.
func readBehaviour(b *simulated.Behaviour, part string) (delay, understood bool) {
	readTime := func(into *time.Duration, text string) bool {
		var err error
		*into, err = time.ParseDuration(text)
		return err == nil && *into >= 0
	}
	switch name, value, _ := strings.Cut(part, ":"); {
	case part == "run":
	case part == "stay-unready":
		b.Unready = true
	case part == "fail-to-pull":
		b.PullError = "not found"
	case name == "exit":
		text, after, timed := strings.Cut(value, ":")
		code, err := strconv.ParseUint(text, 10, 8)
		b.Exit, b.ExitCode = true, int32(code)
		return false, err == nil && (!timed || readTime(&b.After, after))
	case name == "ready-after":
		return true, readTime(&b.ReadyAfter, value)
	case name == "stop-after":
		return true, readTime(&b.StopAfter, value)
	default:
		return false, false
	}
	return false, true
}
