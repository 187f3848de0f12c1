package ops

import (
	"context"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wherry-k8s/wherry/internal/objects"
)

// isAutomatic reports whether an Ingress asks to have a Secret made for it.
func isAutomatic(in *networkingv1.Ingress, secret string) bool {
	return slices.ContainsFunc(objects.AutomaticTLS(in), func(t networkingv1.IngressTLS) bool { return t.SecretName == secret })
}

// whyNoHTTPS returns what keeps an Ingress from the certificates that it asks to be given, or nil.
func (c *Client) whyNoHTTPS(ctx context.Context, in *networkingv1.Ingress) *Obstacle {
	wanted := objects.AutomaticTLS(in)
	if len(wanted) == 0 {
		return nil
	}
	latest := objects.CertificateEvents{}
	for _, e := range c.eventsAbout(ctx, &in.ObjectMeta) {
		latest.Add(&e)
	}
	var failed *Obstacle
	for _, host := range objects.IngressHosts(in) {
		e := latest[objects.HostOf{Ingress: in.UID, Host: host}]
		if e == nil || e.Type != corev1.EventTypeWarning {
			continue
		}
		// The cause may quote a stranger's web server, which must not get to write the remedy.
		cause, remedy := e.Message, ""
		if i := strings.LastIndex(e.Message, objects.RemedyMark); i >= 0 {
			cause, remedy = e.Message[:i], e.Message[i+len(objects.RemedyMark):]
		}
		if failed == nil {
			failed = &Obstacle{Reason: "Certificate", Cause: cause, Remedy: remedy}
		} else if len(failed.Details) < maxListed {
			failed.Details = append(failed.Details, "also "+cause)
		}
	}
	if failed != nil {
		return failed
	}
	for _, t := range wanted {
		if _, err := c.core.Secrets(in.Namespace).Get(ctx, t.SecretName, metav1.GetOptions{}); apierrors.IsNotFound(err) {
			return &Obstacle{
				Reason: "Certificate", Cause: fmt.Sprintf("the certificate for Secret %q has not been issued yet", t.SecretName),
				Remedy: "wait; if this lasts, see its events, and cert-manager's if that is installed",
			}
		}
	}
	return nil
}
