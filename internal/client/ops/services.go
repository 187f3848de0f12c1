package ops

import (
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/wherry-k8s/wherry/internal/client/terminal"
	"github.com/wherry-k8s/wherry/internal/objects"
)

func (c *Client) selectedPods(ctx context.Context, svc *corev1.Service) ([]corev1.Pod, error) {
	list, err := c.core.Pods(svc.Namespace).List(ctx, metav1.ListOptions{LabelSelector: labels.Set(svc.Spec.Selector).String()})
	if err != nil {
		return nil, err
	}
	ending := func(pod corev1.Pod) bool { return objects.PodFinished(&pod) || pod.DeletionTimestamp != nil }
	return slices.DeleteFunc(list.Items, ending), nil
}

// selects reports whether a Service finds its endpoints by a selector.
func selects(svc *corev1.Service) bool {
	return len(svc.Spec.Selector) > 0 && svc.Spec.Type != corev1.ServiceTypeExternalName
}

// mismatch returns what keeps a Service from reaching the pods that it selects, or nil.
func mismatch(svc *corev1.Service, pods []corev1.Pod) *Obstacle {
	if len(pods) == 0 {
		return &Obstacle{
			Reason: "Selector", Cause: fmt.Sprintf("its selector %s matches no pod", labels.Set(svc.Spec.Selector)),
			Remedy: "make the selector agree with the labels of the pod template",
		}
	}
	var declared []corev1.ContainerPort
	undeclared := false // a container may listen on ports that it does not declare
	for i := range pods {
		for _, c := range slices.Concat(pods[i].Spec.InitContainers, pods[i].Spec.Containers) {
			declared = append(declared, c.Ports...)
		}
		undeclared = undeclared || slices.ContainsFunc(pods[i].Spec.Containers, func(c corev1.Container) bool { return len(c.Ports) == 0 })
	}
	for _, port := range svc.Spec.Ports {
		target := port.TargetPort
		if target == (intstr.IntOrString{}) {
			target = intstr.FromInt32(port.Port)
		}
		if hasPort(declared, target.String()) || undeclared && target.Type == intstr.Int {
			continue
		}
		o := &Obstacle{
			Reason: "TargetPort",
			Cause:  fmt.Sprintf("its target port %s matches no port of its pods", &target),
			Remedy: "name the port in the container",
		}
		if len(declared) > 0 {
			o.Remedy = "set targetPort to one that they declare: " + portList(declared)
		}
		return o
	}
	return nil
}

func (c *Client) whyService(ctx context.Context, svc *corev1.Service) (string, *Obstacle, error) {
	summary, o, err := c.whyEndpoints(ctx, svc)
	pending := svc.Spec.Type == corev1.ServiceTypeLoadBalancer && len(svc.Status.LoadBalancer.Ingress) == 0
	if pending && err == nil && !o.known() {
		remedy := "check that the cluster has a load balancer for it"
		if class := svc.Spec.LoadBalancerClass; class != nil {
			remedy = "check that the controller of the class " + *class + " runs, or create the Service with no loadBalancerClass"
		} else if c.isWherry(ctx) {
			remedy = noAddressRemedy
		}
		return "it has no address", c.whyNoAddress(ctx, &svc.ObjectMeta, remedy), nil
	}
	return summary, o, err
}

func (c *Client) whyEndpoints(ctx context.Context, svc *corev1.Service) (string, *Obstacle, error) {
	if !selects(svc) {
		o := &Obstacle{
			Reason: unknown,
			Cause:  "it has no selector, so its endpoints are not pods that can be checked",
			Remedy: "read them: kubectl get endpointslices -l " + discoveryv1.LabelServiceName + "=" + svc.Name,
		}
		if svc.Spec.Type == corev1.ServiceTypeExternalName {
			o.Cause, o.Remedy = "it is an ExternalName for "+svc.Spec.ExternalName, "try that name from a pod"
		}
		return "it selects no pods", o, nil
	}
	pods, err := c.selectedPods(ctx, svc)
	if err != nil {
		return "", nil, err
	}
	serving := len(slices.DeleteFunc(slices.Clone(pods), func(pod corev1.Pod) bool { return !objects.PodReady(&pod) }))
	summary := fmt.Sprintf("%d of %s ready", serving, terminal.Count(len(pods), "pod"))
	if len(pods) == 0 {
		if o := c.whyNoPods(ctx, svc); o != nil {
			return summary, o, nil
		}
	}
	if o := mismatch(svc, pods); o != nil || serving > 0 {
		return summary, o, nil
	}
	_, o, err := c.why(ctx, ref{builtin("", "Pod"), svc.Namespace, pods[0].Name})
	return summary, o, err
}

// whyNoPods explains a workload that would give a Service its pods, and has none. It returns nil if there is no such workload.
func (c *Client) whyNoPods(ctx context.Context, svc *corev1.Service) *Obstacle {
	for _, k := range []kind{builtin("apps", "Deployment"), builtin("apps", "StatefulSet"), builtin("apps", "DaemonSet")} {
		list, err := c.api(k, svc.Namespace).List(ctx, metav1.ListOptions{})
		if err != nil {
			continue
		}
		for i := range list.Items {
			w := as[workload](&list.Items[i])
			if !labels.SelectorFromSet(svc.Spec.Selector).Matches(labels.Set(w.Spec.Template.Labels)) {
				continue
			}
			r := ref{k, svc.Namespace, w.Name}
			switch _, o, _ := c.why(ctx, r); {
			case o != nil:
				o.Cause = fmt.Sprintf("%s: %s", r, o.Cause)
				return o
			case w.desired() > 0: // It has got a pod meanwhile.
			case k.Kind == "DaemonSet":
				return &Obstacle{
					Reason: "NoPods", Cause: r.String() + " suits no node", Remedy: "correct its nodeSelector or its tolerations",
				}
			default:
				return &Obstacle{
					Reason: "NoPods", Cause: r.String() + " has 0 replicas", Remedy: "wherry scale " + r.String() + " --replicas 1",
				}
			}
		}
	}
	return nil
}

// warnOfServices checks each Service against the pods that there will be: those of
// the workloads beside it, and failing that those in the cluster.
func (c *Client) warnOfServices(ctx context.Context, items []*item) {
	for _, it := range items {
		if !it.kind.is("", "Service") {
			continue
		}
		svc := as[corev1.Service](it.Unstructured)
		if !selects(svc) {
			continue
		}
		var pods []corev1.Pod
		for _, other := range items {
			if other.namespace != it.namespace || !other.kind.runsPods() {
				continue
			}
			if template := other.pod(); labels.SelectorFromSet(svc.Spec.Selector).Matches(labels.Set(template.Labels)) {
				pods = append(pods, corev1.Pod{ObjectMeta: template.ObjectMeta, Spec: template.Spec})
			}
		}
		var err error
		if len(pods) == 0 {
			pods, err = c.selectedPods(ctx, svc)
		}
		if o := mismatch(svc, pods); o != nil && err == nil {
			field := map[string]string{"Selector": "spec.selector", "TargetPort": "spec.ports"}[o.Reason]
			c.warning("%s: %s: %s: %s", it.Position(field), it.ref, o.Cause, o.Remedy)
		}
	}
}
