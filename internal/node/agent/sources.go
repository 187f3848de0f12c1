package agent

import (
	"cmp"
	"fmt"
	"iter"
	"maps"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/node/runtime"
	"github.com/wherry-k8s/wherry/internal/store"
)

// source is the content of a ConfigMap or a Secret. One that is optional and
// missing is empty.
type source struct {
	kind     string
	key      store.Key
	optional bool
	text     map[string]string
	binary   map[string][]byte
}

func (r *round) configMap(name string, optional *bool) (source, error) {
	ns := r.pod.Namespace
	src := source{kind: "ConfigMap", key: kinds.ConfigMaps.Key(ns, name), optional: ptr.Deref(optional, false)}
	// Every pod names this one, and a test may have switched off its publisher.
	src.optional = src.optional || r.can.Mounter == nil && name == "kube-root-ca.crt"
	if cm := lookUp(r, kinds.ConfigMaps, ns, name); cm != nil {
		src.text, src.binary = cm.Data, cm.BinaryData
	} else if !src.optional {
		return src, r.waitFor(src.key, fmt.Errorf("configmap %q not found", name))
	}
	return src, nil
}

func (r *round) secret(name string, optional *bool) (source, error) {
	ns := r.pod.Namespace
	src := source{kind: "Secret", key: kinds.Secrets.Key(ns, name), optional: ptr.Deref(optional, false)}
	if secret := lookUp(r, kinds.Secrets, ns, name); secret != nil {
		src.binary = secret.Data
	} else if !src.optional {
		return src, r.waitFor(src.key, fmt.Errorf("secret %q not found", name))
	}
	return src, nil
}

// lookUp returns an object that the pod refers to, or nil. A pod with files to keep up
// to date is woken whenever the object changes. Any other follows only what it has found lacking.
func lookUp[T store.Object](r *round, table store.Table[T], namespace, name string) T {
	if r.can.Mounter != nil {
		r.depend(r.podState, table.Key(namespace, name))
	}
	return table.Get(r.store.Durable(), namespace, name)
}

// waitFor returns err, and has the pod wait for the object at key to change.
func (r *round) waitFor(key store.Key, err error) error {
	added := r.depend(r.podState, key)
	if added {
		r.again = true // it may have changed since it was read
	}
	return err
}

func (s source) get(key string) ([]byte, bool) {
	if text, ok := s.text[key]; ok {
		return []byte(text), true
	}
	data, ok := s.binary[key]
	return data, ok
}

func (s source) all() iter.Seq2[string, []byte] {
	return func(yield func(string, []byte) bool) {
		for key, text := range s.text {
			if !yield(key, []byte(text)) {
				return
			}
		}
		maps.All(s.binary)(yield)
	}
}

// field returns a field of the pod, as the downward API gives it.
func (r *round) field(path string) (string, error) {
	pod := r.pod
	for name, entries := range map[string]map[string]string{"metadata.labels": pod.Labels, "metadata.annotations": pod.Annotations} {
		if key, ok := strings.CutPrefix(path, name+"['"); ok {
			return entries[strings.TrimSuffix(key, "']")], nil
		}
		if path == name {
			var lines []string
			for _, key := range slices.Sorted(maps.Keys(entries)) {
				lines = append(lines, key+"="+strconv.Quote(entries[key]))
			}
			return strings.Join(lines, "\n"), nil
		}
	}
	switch path {
	case "metadata.name":
		return pod.Name, nil
	case "metadata.namespace":
		return pod.Namespace, nil
	case "metadata.uid":
		return string(pod.UID), nil
	case "spec.nodeName", "spec.host":
		return pod.Spec.NodeName, nil
	case "spec.serviceAccountName":
		return pod.Spec.ServiceAccountName, nil
	case "status.hostIP", "status.hostIPs":
		return runtime.Address(r.openedNode(pod.Spec.NodeName)), nil
	case "status.podIP", "status.podIPs":
		return r.address(), nil
	}
	return "", fmt.Errorf("unsupported fieldPath: %s", path)
}

// resourceField returns a request or a limit, rounded up to the divisor.
// A container without a limit has the pod's, or else the node's.
func (r *round) resourceField(own string, ref *corev1.ResourceFieldSelector) (string, error) {
	name := cmp.Or(ref.ContainerName, own)
	i := slices.IndexFunc(r.containers, func(c *container) bool { return c.spec.Name == name })
	if i < 0 {
		return "", fmt.Errorf("container %s not found", name)
	}
	list, resourceName, _ := strings.Cut(ref.Resource, ".")
	resource, has := corev1.ResourceName(resourceName), r.containers[i].spec.Resources
	amount := has.Requests[resource]
	if list == "limits" {
		amount = has.Limits[resource]
		if amount.IsZero() && r.pod.Spec.Resources != nil {
			amount = r.pod.Spec.Resources.Limits[resource]
		}
		if amount.IsZero() {
			amount = r.openedNode(r.pod.Spec.NodeName).Status.Allocatable[resource]
		}
	}
	unit := ref.Divisor
	if unit.IsZero() {
		unit.Set(1)
	}
	value, divisor := amount.Value(), unit.Value()
	if resource == corev1.ResourceCPU {
		value, divisor = amount.MilliValue(), unit.MilliValue()
	}
	return strconv.FormatInt((value+divisor-1)/divisor, 10), nil
}
