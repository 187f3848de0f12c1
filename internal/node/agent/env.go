package agent

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/node/runtime"
)

// containerConfig looks up everything that a container's next run refers to.
func (r *round) containerConfig(c *container) (runtime.ContainerConfig, error) {
	config := runtime.ContainerConfig{
		Spec: c.spec, Image: *c.image, Target: c.target,
		Run: runtime.Run{Container: c.spec.Name, Image: c.spec.Image, ImageID: c.image.ID, ImageKey: c.image.Key},
	}
	if c.role != ephemeral {
		config.Run.Resources = new(c.spec.Resources)
	}
	if c.slept() {
		config.Run.Attempt, config.Run.Previous, config.Run.Wakes = c.run.Attempt, c.run.Previous, c.run.Wakes+1
	} else if c.run != nil {
		config.Run.Attempt, config.Run.Previous = c.run.Attempt+1, c.run.Exit
	}
	env, err := r.environment(c.spec)
	if err != nil || !r.can.Processes {
		return config, err
	}
	if name := r.pod.Spec.RuntimeClassName; name != nil {
		class := kinds.RuntimeClasses.Get(r.store.Durable(), "", *name)
		if class == nil || class.Handler != "runc" && class.Handler != "crun" {
			return config, fmt.Errorf("this node has no runtime for the RuntimeClass %q", *name)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(env.values)) {
		pair := name + "=" + env.values[name]
		if err := runtime.CheckText("environment variable "+name, pair); err != nil {
			return config, fmt.Errorf("%w: encode it, or mount it as a file", err)
		}
		config.Env = append(config.Env, pair)
	}
	spec := *c.spec
	spec.Command, spec.Args = env.expandAll(spec.Command), env.expandAll(spec.Args)
	err = cmp.Or(runtime.CheckText("command", strings.Join(spec.Command, " ")), runtime.CheckText("args", strings.Join(spec.Args, " ")),
		runtime.CheckText("workingDir", spec.WorkingDir))
	if err != nil {
		return config, err
	}
	spec.VolumeMounts = slices.Clone(spec.VolumeMounts)
	for i, m := range spec.VolumeMounts {
		if m.SubPathExpr == "" {
			continue
		}
		var missing []string
		spec.VolumeMounts[i].SubPath = expand(m.SubPathExpr, func(name string) (string, bool) {
			if env.values[name] == "" {
				missing = append(missing, name)
			}
			return env.get(name)
		})
		if missing != nil {
			return config, fmt.Errorf("missing value for %s", strings.Join(missing, ", "))
		}
	}
	config.Spec = &spec
	return config, env.err()
}

// environment returns a container's variables. Later sources win: Services, envFrom, env.
func (r *round) environment(c *corev1.Container) (*variables, error) {
	env := &variables{values: map[string]string{}}
	if r.can.Processes {
		r.addServices(env.values)
	}
	for _, from := range c.EnvFrom {
		var src source
		var err error
		if ref := from.ConfigMapRef; ref != nil {
			src, err = r.configMap(ref.Name, ref.Optional)
			src.binary = nil
		} else if ref := from.SecretRef; ref != nil {
			src, err = r.secret(ref.Name, ref.Optional)
		}
		if err != nil {
			return nil, err
		}
		for key, value := range src.all() {
			env.set(from.Prefix+key, string(value))
			if err := env.err(); err != nil {
				return nil, err
			}
		}
	}
	for _, v := range c.Env {
		if v.ValueFrom == nil {
			env.set(v.Name, expand(v.Value, env.get))
		} else if value, ok, err := r.valueFrom(c, v.ValueFrom); err != nil {
			return nil, err
		} else if ok {
			env.set(v.Name, value)
		}
		if err := env.err(); err != nil {
			return nil, err
		}
	}
	return env, nil
}

func (r *round) valueFrom(c *corev1.Container, from *corev1.EnvVarSource) (value string, ok bool, err error) {
	var src source
	var key string
	switch {
	case from.FieldRef != nil:
		value, err = r.field(from.FieldRef.FieldPath)
		return value, true, err
	case from.ResourceFieldRef != nil:
		value, err = r.resourceField(c.Name, from.ResourceFieldRef)
		return value, true, err
	case from.ConfigMapKeyRef != nil:
		key = from.ConfigMapKeyRef.Key
		src, err = r.configMap(from.ConfigMapKeyRef.Name, from.ConfigMapKeyRef.Optional)
		src.binary = nil
	case from.SecretKeyRef != nil:
		key = from.SecretKeyRef.Key
		src, err = r.secret(from.SecretKeyRef.Name, from.SecretKeyRef.Optional)
	case !r.can.Processes:
		return "", false, nil
	default:
		return "", false, errors.New("this node cannot read variables from files (fileKeyRef)")
	}
	if err != nil {
		return "", false, err
	}
	data, ok := src.get(key)
	if !ok && !src.optional {
		return "", false, r.waitFor(src.key, fmt.Errorf("couldn't find key %s in %s %s/%s", key, src.kind, src.key.Namespace, src.key.Name))
	}
	return string(data), ok, nil
}

// addServices adds the variables that describe Services, in the style of Docker's links.
func (r *round) addServices(env map[string]string) {
	state := r.store.Durable()
	services := []*corev1.Service{kinds.Services.Get(state, metav1.NamespaceDefault, "kubernetes")}
	if ptr.Deref(r.pod.Spec.EnableServiceLinks, true) {
		services = slices.AppendSeq(services, kinds.Services.List(state, r.pod.Namespace))
	}
	upper := func(s string) string { return strings.ToUpper(strings.ReplaceAll(s, "-", "_")) }
	for _, svc := range services {
		if svc == nil || net.ParseIP(svc.Spec.ClusterIP) == nil {
			continue
		}
		name, ip := upper(svc.Name), svc.Spec.ClusterIP
		env[name+"_SERVICE_HOST"] = ip
		for i, p := range svc.Spec.Ports {
			port, protocol := strconv.Itoa(int(p.Port)), strings.ToLower(string(p.Protocol))
			url := protocol + "://" + net.JoinHostPort(ip, port)
			if i == 0 {
				env[name+"_SERVICE_PORT"], env[name+"_PORT"] = port, url
			}
			if p.Name != "" {
				env[name+"_SERVICE_PORT_"+upper(p.Name)] = port
			}
			link := name + "_PORT_" + port + "_" + upper(protocol)
			env[link], env[link+"_PROTO"], env[link+"_PORT"], env[link+"_ADDR"] = url, protocol, port, ip
		}
	}
}
