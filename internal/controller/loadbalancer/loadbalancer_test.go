package loadbalancer

import (
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wherry-k8s/wherry/internal/controller"
	"github.com/wherry-k8s/wherry/internal/objects/objectstest"
	"github.com/wherry-k8s/wherry/internal/store"
)

func TestPlan(t *testing.T) {
	st := objectstest.NewStore(t)
	// expect applies a plan, and compares what it did.
	expect := func(want ...string) {
		t.Helper()
		var got []string
		for _, action := range Plan(controller.State{Snapshot: st.Durable()}, store.Key{}) {
			switch a := action.(type) {
			case controller.Event:
				got = append(got, a.About.GetName()+": "+strings.TrimPrefix(a.Message, "No address yet: "))
			case controller.Write:
				st.Put(a.Object)
				var addresses []string
				if svc, ok := a.Object.(*corev1.Service); ok {
					for _, in := range svc.Status.LoadBalancer.Ingress {
						addresses = append(addresses, in.IP)
					}
				} else {
					for _, in := range a.Object.(*networkingv1.Ingress).Status.LoadBalancer.Ingress {
						addresses = append(addresses, in.IP)
					}
				}
				got = append(got, fmt.Sprint(a.Object.GetName(), " at ", addresses))
			}
		}
		if g, w := strings.Join(got, "\n"), strings.Join(want, "\n"); g != w {
			t.Errorf("got:\n%s\nwant:\n%s", g, w)
		}
	}
	node := func(address string, ready corev1.ConditionStatus) *corev1.Node {
		return &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: address}, Status: corev1.NodeStatus{
			Addresses:  []corev1.NodeAddress{{Type: corev1.NodeInternalIP, Address: address}},
			Conditions: []corev1.NodeCondition{{Type: corev1.NodeReady, Status: ready}},
		}}
	}
	balancer := func(name string, created int64, port int32) *corev1.Service {
		svc := objectstest.Service(name, "")
		svc.CreationTimestamp, svc.Spec.Type, svc.Spec.Ports[0].Port = metav1.Unix(created, 0), corev1.ServiceTypeLoadBalancer, port
		svc.Spec.Ports = svc.Spec.Ports[:1]
		return svc
	}

	foreign := balancer("foreign", 0, 9000)
	foreign.Spec.LoadBalancerClass = new("example.test/other")
	st.Put(balancer("first", 2, 9000), foreign, objectstest.Ingress("site", "", networkingv1.PathTypePrefix, "/", "web"))
	expect()
	st.Put(node("192.0.2.1", corev1.ConditionTrue), node("192.0.2.2", corev1.ConditionFalse))
	st.Put(node("garbled", corev1.ConditionTrue))
	expect("first at [192.0.2.1]", "site at [192.0.2.1]")
	expect()

	older, ssh, api := balancer("older", 1, 9000), balancer("ssh", 3, 22), balancer("api", 4, 8080)
	server := objectstest.Slice("kubernetes")
	server.Name = "kubernetes-192-0-2-1-8080"
	st.Put(older, ssh, api, server)
	expect("older: TCP port 9000 of the nodes belongs to Service default/first",
		"ssh: TCP port 22 of the nodes belongs to the nodes' SSH servers",
		"api: TCP port 8080 of the nodes belongs to the API server")
	st.Delete(ssh, api, server)

	// A lone server has no slice of its own, and is known by its Service.
	lone, external, tunnel := objectstest.Service("kubernetes", ""), objectstest.Service("external", ""), balancer("tunnel", 5, 8472)
	lone.Spec.Ports[0].TargetPort.IntVal = 8080
	external.Spec.ExternalIPs, external.Spec.Ports[0].Port = []string{"192.0.2.1"}, 22
	tunnel.Spec.Ports[0].Protocol = corev1.ProtocolUDP
	st.Put(lone, api, external, tunnel)
	expect("external: Not served on the nodes' own addresses: TCP port 22 of the nodes belongs to the nodes' SSH servers",
		"older: TCP port 9000 of the nodes belongs to Service default/first",
		"api: TCP port 8080 of the nodes belongs to the API server",
		"tunnel: UDP port 8472 of the nodes belongs to the tunnel between nodes")
	st.Delete(api, external, tunnel)

	st.Put(balancer("first", 2, 80), node("192.0.2.2", corev1.ConditionTrue))
	expect("older at [192.0.2.1 192.0.2.2]", "first at [192.0.2.1 192.0.2.2]",
		"site: TCP port 80 of the nodes belongs to Service default/first", "site at []")
	st.Put(node("192.0.2.1", corev1.ConditionUnknown), node("192.0.2.2", corev1.ConditionUnknown))
	expect()
}
