package agent

import (
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
)

// maxExpansion bounds the bytes that are copied to make a container's variables and arguments. Without it, forty
// variables that each name the one before twice would take a terabyte. Linux gives a process 6 MiB of them at most.
const maxExpansion = 16 << 20

var errExpansion = fmt.Errorf("the variables and arguments come to more than %d MiB", maxExpansion>>20)

// variables are those of a container. Once err fails, their values and whatever was expanded are incomplete.
type variables struct {
	values map[string]string
	copied int64
}

// literalVariables returns those that a probe's command may refer to.
func literalVariables(c *corev1.Container) *variables {
	env := &variables{values: map[string]string{}}
	for _, v := range c.Env {
		env.values[v.Name] = v.Value
	}
	return env
}

func (v *variables) err() error {
	if v.copied > maxExpansion {
		return errExpansion
	}
	return nil
}

func (v *variables) set(name, value string) {
	v.copied += int64(len(name) + len(value))
	v.values[name] = value
}

func (v *variables) get(name string) (value string, ok bool) {
	if v.err() == nil {
		value, ok = v.values[name]
	}
	v.copied += int64(len(value))
	return value, ok
}

func (v *variables) expandAll(words []string) []string {
	words = slices.Clone(words)
	for i, w := range words {
		words[i] = expand(w, v.get)
	}
	return words
}

// expand replaces each $(NAME) that has a value, and each $$ by $.
func expand(s string, value func(name string) (string, bool)) string {
	var out strings.Builder
	for {
		before, after, found := strings.Cut(s, "$")
		out.WriteString(before)
		if !found {
			return out.String()
		}
		text := "$"
		s = strings.TrimPrefix(after, "$")
		if strings.HasPrefix(after, "(") {
			if name, rest, closed := strings.Cut(after[1:], ")"); closed {
				var ok bool
				text, ok = value(name)
				if !ok {
					text = "$(" + name + ")"
				}
				s = rest
			}
		}
		out.WriteString(text)
	}
}
