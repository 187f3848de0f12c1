package ops

import (
	"cmp"
	"context"
	"crypto/x509"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	certutil "k8s.io/client-go/util/cert"

	"github.com/wherry-k8s/wherry/internal/base/history"
	"github.com/wherry-k8s/wherry/internal/names"
	"github.com/wherry-k8s/wherry/internal/objects"
)

// A Port is one that other machines can reach, unless a firewall is in the way.
type Port = history.Port

// A Certificate is that of an Ingress's or a Gateway's Secret.
type Certificate struct {
	Namespace string    `json:"namespace"`
	Secret    string    `json:"secret"`
	Hosts     []string  `json:"hosts,omitempty"`
	Expires   time.Time `json:"expires"`
	// Soon says that less than three weeks are left, and less than a quarter of its life. Renewals come at a third.
	Soon bool `json:"soon,omitempty"`
}

func (a *Application) selectedBy(svc *corev1.Service) bool {
	podLabels := a.state.Spec.Template.Labels
	if a.Kind == "Pod" {
		podLabels = a.state.Labels
	}
	return svc.Namespace == a.Namespace && selects(svc) && labels.ValidatedSetSelector(svc.Spec.Selector).Matches(labels.Set(podLabels))
}

// addresses returns where an application is reached, the most public first.
func (in *inventory) addresses(app *Application) (all []string) {
	var published, internal []string
	node := "NODE"
	for _, pod := range app.pods {
		node = cmp.Or(pod.Status.HostIP, node)
	}
	for _, svc := range in.services {
		if !app.selectedBy(svc) {
			continue
		}
		for _, ingress := range in.ingresses {
			if ingress.Namespace == svc.Namespace {
				all = append(all, urlsOf(ingress, svc.Name)...)
			}
		}
		all = append(all, in.routeURLs(svc)...)
		for _, port := range svc.Spec.Ports {
			switch balanced := svc.Status.LoadBalancer.Ingress; {
			case len(balanced) > 0:
				published = append(published, joinPort(cmp.Or(balanced[0].IP, balanced[0].Hostname), port.Port))
			case svc.Annotations[names.HostIP] != "":
				published = append(published, joinPort(svc.Annotations[names.HostIP], port.Port))
			case port.NodePort != 0:
				published = append(published, joinPort(node, port.NodePort))
			default:
				internal = append(internal, joinPort(svc.Name+"."+svc.Namespace, port.Port))
			}
		}
	}
	for _, pod := range app.pods {
		for _, port := range hostPorts(pod) {
			published = append(published, joinPort(cmp.Or(port.HostIP, pod.Status.HostIP), port.HostPort))
		}
	}
	seen := map[string]bool{}
	return slices.DeleteFunc(slices.Concat(all, published, internal), func(address string) bool {
		repeated := seen[address]
		seen[address] = true
		return repeated
	})
}

func joinPort(host string, port int32) string { return net.JoinHostPort(host, fmt.Sprint(port)) }

// urlsOf returns the URLs that an Ingress leads to a Service.
func urlsOf(ingress *networkingv1.Ingress, service string) (urls []string) {
	add := func(backend *networkingv1.IngressBackend, host, path string) {
		if backend == nil || backend.Service == nil || backend.Service.Name != service {
			return
		}
		scheme := "http://"
		for _, t := range objects.IngressTLS(ingress) {
			if host != "" && (slices.Contains(t.Hosts, host) || slices.Contains(t.Hosts, objects.WildcardOver(host))) {
				scheme = "https://"
			}
		}
		if balanced := ingress.Status.LoadBalancer.Ingress; host == "" && len(balanced) > 0 {
			host = cmp.Or(balanced[0].IP, balanced[0].Hostname)
		}
		if host != "" {
			urls = append(urls, scheme+host+strings.TrimSuffix(path, "/"))
		}
	}
	for _, rule := range ingress.Spec.Rules {
		if rule.HTTP == nil {
			continue
		}
		for _, path := range rule.HTTP.Paths {
			add(&path.Backend, rule.Host, path.Path)
		}
	}
	add(ingress.Spec.DefaultBackend, "", "")
	return urls
}

func hostPorts(pod *corev1.Pod) (ports []corev1.ContainerPort) {
	if pod.Spec.NodeName == "" || objects.PodFinished(pod) {
		return nil
	}
	for _, c := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		ports = append(ports, c.Ports...)
	}
	return slices.DeleteFunc(ports, func(p corev1.ContainerPort) bool { return p.HostPort == 0 })
}

func isLoopback(address string) bool {
	parsed, err := netip.ParseAddr(address)
	return err == nil && parsed.IsLoopback()
}

// openPorts returns the ports that objects publish, which no socket shows, and those that the machines listen on.
func (in *inventory) openPorts() []Port {
	holders := map[Port]string{}
	add := func(protocol corev1.Protocol, number int32, holder string) {
		if port := (Port{Protocol: string(protocol), Number: number}); number != 0 && holders[port] == "" {
			holders[port] = holder
		}
	}
	for _, svc := range in.services {
		holder, address := "service/"+svc.Name+" in "+svc.Namespace, svc.Annotations[names.HostIP]
		for _, port := range svc.Spec.Ports {
			if len(svc.Status.LoadBalancer.Ingress)+len(svc.Spec.ExternalIPs) > 0 || address != "" && !isLoopback(address) {
				add(port.Protocol, port.Port, holder)
			}
			add(port.Protocol, port.NodePort, holder)
		}
	}
	for _, pod := range in.pods {
		for _, port := range hostPorts(pod) {
			if !isLoopback(port.HostIP) {
				add(port.Protocol, port.HostPort, "pod/"+pod.Name+" in "+pod.Namespace)
			}
		}
	}
	served := slices.ContainsFunc(in.ingresses,
		func(ingress *networkingv1.Ingress) bool { return len(ingress.Status.LoadBalancer.Ingress) > 0 })
	for _, port := range in.listening {
		if served && (port.Number == 80 || port.Number == 443) {
			port.Holder = "the ingress"
		}
		add(corev1.Protocol(port.Protocol), port.Number, cmp.Or(port.Holder, in.gatewayOn(port.Number), "another program"))
	}
	ports := slices.SortedFunc(maps.Keys(holders), func(a, b Port) int {
		return cmp.Or(cmp.Compare(a.Number, b.Number), cmp.Compare(a.Protocol, b.Protocol))
	})
	for i, port := range ports {
		ports[i].Holder = holders[port]
	}
	return ports
}

// certificates returns those that Ingresses and Gateways use, the first to expire first. It takes nothing else from their Secrets.
func (c *Client) certificates(ctx context.Context, in *inventory) (all []Certificate) {
	asked := map[string]bool{}
	for _, ingress := range in.certified() {
		for _, t := range objects.IngressTLS(ingress) {
			name := ingress.Namespace + "/" + t.SecretName
			if t.SecretName == "" || asked[name] || len(asked) >= maxJudged {
				continue
			}
			asked[name] = true
			secret, err := c.core.Secrets(ingress.Namespace).Get(ctx, t.SecretName, metav1.GetOptions{})
			if err != nil {
				in.omit("certificates", err)
			} else if chain, err := certutil.ParseCertsPEM(secret.Data[corev1.TLSCertKey]); err == nil { // `why` tells of the others.
				all = append(all, Certificate{ingress.Namespace, t.SecretName, t.Hosts, chain[0].NotAfter, expiresSoon(chain[0])})
			}
		}
	}
	slices.SortStableFunc(all, func(a, b Certificate) int { return a.Expires.Compare(b.Expires) })
	return all
}

func expiresSoon(c *x509.Certificate) bool {
	return time.Until(c.NotAfter) < min(21*24*time.Hour, c.NotAfter.Sub(c.NotBefore)/4)
}
