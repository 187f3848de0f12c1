package agent_test

import (
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func (w world) createMebibyte() {
	big := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: "big"}, Data: map[string]string{"k": strings.Repeat("x", 1<<20-1)}}
	w.check(w.core.ConfigMaps("default").Create(w.Context(), big, metav1.CreateOptions{}))
}

// numbered joins n copies of a format, which is given each number and the one before.
func numbered(n int, format string) (list string) {
	for i := 1; i <= n; i++ {
		list += fmt.Sprintf(format, i, i-1) + ","
	}
	return list
}

func TestVariablesCannotMultiplyWithoutEnd(t *testing.T) {
	w := newWorld(t)
	w.createMebibyte()
	const doubling = `{name: V%[1]d, value: "$(V%[2]d)$(V%[2]d)"}`
	const whole, key = `{prefix: P%[1]d, configMapRef: {name: big}}`, `{name: V%[1]d, valueFrom: {configMapKeyRef: {name: big, key: k}}}`
	for i, c := range []struct{ fields, want string }{
		{"env: [{name: V0, value: x}," + numbered(20, doubling) + "]", "Running ready"},
		{"env: [{name: V0, value: x}," + numbered(24, doubling) + "]", "Pending CreateContainerConfigError"},
		{"envFrom: [" + numbered(6, whole) + "]", "Running ready"},
		{"envFrom: [" + numbered(17, whole) + "]", "Pending CreateContainerConfigError"},
		{"env: [" + numbered(17, key) + "]", "Pending CreateContainerConfigError"},
	} {
		w.create(fmt.Sprint("p", i), "containers: [{name: a, image: any, "+c.fields+"}]")
		w.is(fmt.Sprint("p", i), c.want)
	}
}

func TestAProbesCommandCannotMultiplyWithoutEnd(t *testing.T) {
	s := newStage(t)
	s.create("p", fmt.Sprintf(`containers: [{name: a, image: any, env: [{name: A, value: %s}], readinessProbe: {exec: {command: [%q]}}}]`,
		strings.Repeat("x", 1<<16), strings.Repeat("$(A)", 1<<9)))
	s.pass(0)
	s.same(s.summary(), "Running unready")
}

func TestProjectedFilesCannotMultiplyWithoutEnd(t *testing.T) {
	w := newWorld(t)
	w.createMebibyte()
	for name, volumes := range map[string]string{
		"within":  numbered(63, `{name: v%[1]d, configMap: {name: big}}`),
		"volumes": numbered(65, `{name: v%[1]d, configMap: {name: big}}`),
		"items":   "{name: v, configMap: {name: big, items: [" + numbered(65, `{key: k, path: f%[1]d}`) + "]}}",
	} {
		w.create(name, "{containers: [{name: a, image: any}], volumes: ["+volumes+"]}")
	}
	w.is("within", "Running ready")
	w.is("volumes", "Pending ContainerCreating")
	w.is("items", "Pending ContainerCreating")
}
