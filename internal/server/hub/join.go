package hub

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apiserver/pkg/authentication/user"

	"github.com/wherry-k8s/wherry/internal/api"
	"github.com/wherry-k8s/wherry/internal/auth/jointoken"
	"github.com/wherry-k8s/wherry/internal/auth/nodeauth"
	"github.com/wherry-k8s/wherry/internal/auth/rbac"
	"github.com/wherry-k8s/wherry/internal/base/apistatus"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/names"
	"github.com/wherry-k8s/wherry/internal/nodeapi"
	"github.com/wherry-k8s/wherry/internal/registry"
	"github.com/wherry-k8s/wherry/internal/store"
)

func (h *Hub) serveAuthority(c *api.Call) error {
	c.Writer.Header().Set("Content-Type", "application/x-pem-file")
	_, _ = c.Writer.Write(h.cfg.Authority.Cert) // a client that is gone cannot be told
	return nil
}

func (h *Hub) serveInvitation(c *api.Call) error {
	if !slices.Contains(c.User.GetGroups(), user.AllAuthenticated) {
		return apierrors.NewUnauthorized("Unauthorized")
	}
	server := h.cfg.Address
	if server.Addr().IsUnspecified() {
		server = netip.AddrPortFrom(h.machineAddress(), server.Port())
	}
	return c.SendJSON(nodeapi.Invitation{CA: h.cfg.Authority.Cert, Server: server, Hosts: h.cfg.Hosts})
}

// machineAddress returns the address that this machine's node goes by, or else
// any by which other machines may reach it, or else loopback.
func (h *Hub) machineAddress() netip.Addr {
	own := MachineAddresses()
	for n := range kinds.Nodes.List(h.store.Durable(), "") {
		for _, a := range n.Status.Addresses {
			if addr, _ := netip.ParseAddr(a.Address); slices.Contains(own, addr) {
				return addr
			}
		}
	}
	return append(own, netip.AddrFrom4([4]byte{127, 0, 0, 1}))[0]
}

// MachineAddresses returns those by which other machines may reach this one.
func MachineAddresses() (own []netip.Addr) {
	found, _ := net.InterfaceAddrs()
	for _, a := range found {
		p, _ := netip.ParsePrefix(a.String())
		if addr := p.Addr(); addr.Is4() && addr.IsGlobalUnicast() && !nodeapi.ClusterRange().Contains(addr) {
			own = append(own, addr)
		}
	}
	return own
}

// HasMachines reports whether any node with real containers has joined.
func (h *Hub) HasMachines() bool {
	for n := range kinds.Nodes.List(h.store.Durable(), "") {
		if joined(n) && n.Annotations[names.VolumeRoot] != "" {
			return true
		}
	}
	return false
}

// serveJoin issues a node's certificate, the first or a later one.
func (h *Hub) serveJoin(c *api.Call) error {
	var a nodeapi.Application
	if err := decode(c, &a); err != nil {
		return err
	}
	request, err := x509.ParseCertificateRequest(a.Request)
	if err == nil {
		err = errors.Join(request.CheckSignature(), nodeapi.CheckName(a.Name))
	}
	if err != nil {
		return apierrors.NewBadRequest(err.Error())
	}
	id := nodeauth.Identity{Name: a.Name, Key: nodeauth.Fingerprint(request.RawSubjectPublicKeyInfo)}
	state := h.store.Durable()
	if caller, _ := nodeauth.Identify(c.User); caller == id {
		err = revoked(state, id)
	} else if rbac.Privileged(c.User) {
		state, err = h.enrol(c.Context(), id, a, true)
	} else if err = h.checkToken(state, a.Token); err == nil {
		state, err = h.enrol(c.Context(), id, a, false)
	}
	if err != nil {
		return err
	}
	var admission nodeapi.Admission
	if admission.PodRange, err = netip.ParsePrefix(kinds.Nodes.Get(state, "", id.Name).Spec.PodCIDR); err != nil {
		return apierrors.NewBadRequest(fmt.Sprintf("node %q has no pod range: delete it, and join again", id.Name))
	}
	template := x509.Certificate{Subject: id.Subject(), ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}}
	if admission.Certificate, err = h.cfg.Authority.Sign(template, request.PublicKey); err != nil {
		return err
	}
	return c.SendJSON(admission)
}

func (h *Hub) checkToken(state store.Reader, text string) error {
	token, err := jointoken.Parse(text)
	if err == nil {
		err = token.Check(state, h.cfg.Registry.Clock.Now())
	}
	if err != nil {
		return apierrors.NewUnauthorized(err.Error())
	}
	return nil
}

var errRangeTaken = apierrors.NewConflict(corev1.Resource("nodes"), "", errors.New("another node took the pod range"))

// enrol returns a durable state in which the identity has its Node. A server,
// which is trusted, may take over the node that lived in its process before.
func (h *Hub) enrol(ctx context.Context, id nodeauth.Identity, a nodeapi.Application, trusted bool) (*store.Snapshot, error) {
	for ctx.Err() == nil {
		state := h.store.Pending()
		req := registry.Request{Manager: nodeapi.Manager, Starting: trusted}
		switch old := kinds.Nodes.Get(state, "", id.Name); {
		case id.Revoked(state) == nil: // an answer was lost, or a certificate has expired
			return state, state.Wait(ctx)
		case old == nil:
			pods, err := chooseRange(nodeapi.FreeRanges(state), a.PodRange)
			if err != nil {
				return nil, apistatus.Errorf(http.StatusForbidden, metav1.StatusReasonForbidden, "%v", err)
			}
			req.Verb, req.Object = registry.Create, &corev1.Node{
				ObjectMeta: metav1.ObjectMeta{Name: id.Name, Annotations: map[string]string{names.NodeKey: id.Key}},
				Spec:       corev1.NodeSpec{PodCIDR: pods.String()},
			}
			req.Require = func(now store.Reader) error {
				if !slices.Contains(nodeapi.FreeRanges(now), pods) {
					return errRangeTaken
				}
				return nil
			}
		case trusted && a.Returning && old.Annotations[names.LocalNode] != "" && !h.isLocal(id.Name):
			next := old.DeepCopy()
			next.Annotations[names.NodeKey] = id.Key
			delete(next.Annotations, names.LocalNode)
			req.Verb, req.Object = registry.Update, next
		default:
			return nil, apistatus.Errorf(http.StatusConflict, metav1.StatusReasonAlreadyExists, "%v", nodeapi.NameTaken(id.Name))
		}
		if _, err := h.cfg.Registry.Do(ctx, req); err != nil && !apierrors.IsConflict(err) && !apierrors.IsAlreadyExists(err) {
			return nil, err
		}
	}
	return nil, ctx.Err()
}

// chooseRange leaves the first range of all for last: a server's own node may
// be using it even while its Node is deleted.
func chooseRange(free []netip.Prefix, wanted netip.Prefix) (netip.Prefix, error) {
	switch {
	case slices.Contains(free, wanted):
		return wanted, nil
	case len(free) == 0:
		return netip.Prefix{}, nodeapi.ErrNoRange
	case len(free) > 1 && free[0].Addr() == nodeapi.ClusterRange().Addr():
		return free[1], nil
	}
	return free[0], nil
}
