package remote

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/wherry-k8s/wherry/internal/nodeapi"
	"github.com/wherry-k8s/wherry/internal/objects"
	"github.com/wherry-k8s/wherry/internal/objects/lookup"
)

// retryDelay is the longest wait between rounds of the servers.
const retryDelay = time.Second

// errRenewed ends a session whose connection has the old certificate.
var errRenewed = errors.New("the certificate was renewed")

// fatal marks a failure that no other server, and no later attempt, would mend.
type fatal struct{ error }

func (f fatal) Unwrap() error { return f.error }

// connect keeps the node in a session with some server. It returns when ctx
// ends, or with the reason that the node cannot go on.
func (l *link) connect(ctx context.Context) error {
	var failed []string // the servers that have had their turn in this round
	mayUseToken, reported := l.cfg.Token != "", false
	for ctx.Err() == nil {
		untried := slices.DeleteFunc(l.servers(), func(host string) bool { return slices.Contains(failed, host) })
		if len(untried) == 0 {
			if l.member.get().ServiceRange.IsValid() && l.mirror.whole() {
				l.markUsable()
			}
			failed = nil
			pause(ctx, retryDelay/4+rand.N(retryDelay*3/4))
			continue
		}
		served, err := l.tryServer(ctx, untried[0], mayUseToken)
		if served {
			// A token is for the start alone, or deleting the Node would revoke nothing.
			failed, mayUseToken, reported = nil, false, false
		}
		switch {
		case ctx.Err() != nil, errors.Is(err, errRenewed):
			continue
		case errors.As(err, &fatal{}):
			return err
		case !reported:
			l.cfg.Log.Warn("no server for now; pods keep running", "server", untried[0], "error", err)
			reported = true
		}
		failed = append(failed, untried[0])
	}
	return nil
}

// tryServer joins at a server if the node must, and has a session there.
func (l *link) tryServer(ctx context.Context, host string, mayUseToken bool) (served bool, err error) {
	before := l.member.get()
	if before.Joined() {
		if served, err = l.runSession(ctx, host); served || !refused(err) {
			return served, err
		}
		if !mayUseToken && l.cfg.Admin == nil {
			return false, fatal{explain(err)}
		}
	}
	if err := l.member.join(ctx, host); err != nil {
		// Somebody is watching a join by token. A server's own node waits for its cluster.
		if l.cfg.Admin == nil || apierrors.IsAlreadyExists(err) || apierrors.IsBadRequest(err) {
			err = fatal{fmt.Errorf("cannot join: %w", err)}
		}
		return false, err
	}
	select {
	case <-l.usable:
		if now := l.member.get().PodRange; now != before.PodRange {
			return false, fatal{fmt.Errorf("the node has joined again, with the pod range %s in place of %s: start it again",
				now, before.PodRange)}
		}
	default:
	}
	return l.runSession(ctx, host)
}

// refused reports whether a server will not have the node's certificate.
func refused(err error) bool {
	return apierrors.IsUnauthorized(err) || apierrors.ReasonForError(err) == nodeapi.Revoked
}

func explain(refusal error) error {
	const rejoin = "run `wherry token` on a server, and what it prints here"
	if apierrors.IsUnauthorized(refusal) {
		return errors.New("the server refuses the node's certificate, which has expired or is damaged: " + rejoin +
			"; the node keeps its name and pods")
	}
	return fmt.Errorf("%w: `wherry reset` removes its containers; to join again, %s", refusal, rejoin)
}

// servers returns the host and port of each known server: those given first,
// then the endpoints of the kubernetes Service, the ready ones ahead, and then the
// last to serve the node, which is listed nowhere once its cluster has left etcd.
func (l *link) servers() (hosts []string) {
	add := func(host string) {
		if !slices.Contains(hosts, host) {
			hosts = append(hosts, host)
		}
	}
	m := l.member.get()
	for _, server := range slices.Concat(l.cfg.Servers, m.Servers) {
		if host, err := hostOf(server); err == nil {
			add(host)
		}
	}
	sets := lookup.Servers(l.mirror.Durable())
	for _, running := range []bool{true, false} {
		for _, set := range sets {
			port, named := objects.EndpointPort(set, "https")
			for _, e := range set.Endpoints {
				// Unlike a pod, a server may be on loopback: it has to show its certificate.
				if named && len(e.Addresses) > 0 && objects.EndpointReady(&e) == running {
					add(net.JoinHostPort(e.Addresses[0], fmt.Sprint(port)))
				}
			}
		}
	}
	if m.API.IsValid() {
		add(m.API.String())
	}
	return hosts
}
