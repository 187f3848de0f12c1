// Package streams serves the logs of a node's pods, and exec, attach and port-forward.
package streams

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/wherry-k8s/wherry/internal/base/clock"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/node/runtime"
	"github.com/wherry-k8s/wherry/internal/store"
)

// Node is where the pods are.
type Node struct {
	Runtime runtime.Runtime
	Clock   *clock.Clock
	// Serves reports whether Runtime has the pods of the named Node.
	Serves func(node string) bool
	// KeepAwake returns once a pod is awake, which it then stays until done is called.
	KeepAwake func(context.Context, *corev1.Pod) (done func())
}

func (n *Node) executor() runtime.Executor { return n.Runtime.Capabilities().Executor }

// Handler serves the log, exec, attach and portforward subresources of
// pods, at the paths and with the parameters that the API has for them. The
// caller has authorised and admitted the request. With a nil Node it answers
// only that no node here runs the pod.
func Handler(s *store.Store, n *Node) http.Handler {
	mux := http.NewServeMux()
	route := func(subresource string, serve func(*Node, http.ResponseWriter, *http.Request, *corev1.Pod) error) {
		mux.HandleFunc("/api/v1/namespaces/{namespace}/pods/{name}/"+subresource, func(w http.ResponseWriter, req *http.Request) {
			pod := kinds.Pods.Get(s.Durable(), req.PathValue("namespace"), req.PathValue("name"))
			var err error
			switch {
			case subresource == "log" && n.asksForRun(req):
				err = n.serveRunLog(w, req, pod)
			case pod == nil:
				err = apierrors.NewNotFound(corev1.Resource("pods"), req.PathValue("name"))
			case pod.Spec.NodeName == "" && subresource == "log":
				w.WriteHeader(http.StatusNoContent)
			case pod.Spec.NodeName == "":
				err = badRequest("pod %s does not have a host assigned", pod.Name)
			case n == nil || !n.Serves(pod.Spec.NodeName):
				err = apierrors.NewServiceUnavailable(fmt.Sprintf("node %q has no agent that this server can reach", pod.Spec.NodeName))
			case n.executor() == nil && subresource != "log":
				err = badRequest("pod %s is simulated, so it has no process to connect to", pod.Name)
			case subresource == "log":
				err = serve(n, w, req, pod)
			default:
				defer n.KeepAwake(req.Context(), pod)()
				err = serve(n, w, req, pod)
			}
			if err != nil {
				writeError(w, err)
			}
		})
	}
	route("log", (*Node).serveLogs)
	route("exec", (*Node).serveExec)
	route("attach", (*Node).serveAttach)
	route("portforward", (*Node).servePortForward)
	return mux
}

func badRequest(format string, args ...any) error {
	return apierrors.NewBadRequest(fmt.Sprintf(format, args...))
}

func writeError(w http.ResponseWriter, err error) {
	var refusal *apierrors.StatusError
	if !errors.As(err, &refusal) {
		refusal = apierrors.NewInternalError(err)
	}
	status := refusal.Status()
	status.APIVersion, status.Kind = "v1", "Status"
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(int(status.Code))
	_ = json.NewEncoder(w).Encode(status)
}

// chooseContainer checks the name that a client gave, which may be empty if there is no choice.
func chooseContainer(pod *corev1.Pod, name string) (string, error) {
	var names []string
	for _, c := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		names = append(names, c.Name)
	}
	for _, c := range pod.Spec.EphemeralContainers {
		names = append(names, c.Name)
	}
	switch {
	case name == "" && len(pod.Spec.Containers) == 1:
		return pod.Spec.Containers[0].Name, nil
	case name == "":
		return "", badRequest("a container name must be specified for pod %s, choose one of: [%s]", pod.Name, strings.Join(names, " "))
	case !slices.Contains(names, name):
		return "", badRequest("container %s is not valid for pod %s", name, pod.Name)
	}
	return name, nil
}

// Flag reads a boolean parameter as the API does: it is true unless it is absent, 0 or false.
func Flag(query url.Values, name string) bool {
	values := query[name]
	return len(values) > 0 && values[0] != "0" && !strings.EqualFold(values[0], "false")
}
