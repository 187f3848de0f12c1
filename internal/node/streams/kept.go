package streams

import (
	"net/http"
	"strconv"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"

	"github.com/wherry-k8s/wherry/internal/base/logapi"
)

// asksForRun reports whether a request for a log names its run, and this node can find runs so.
func (n *Node) asksForRun(req *http.Request) bool {
	return n != nil && n.Runtime.Capabilities().LogKeeper != nil && req.URL.Query().Has(logapi.UIDParam)
}

// serveRunLog serves the log of a run whose pod need not exist. The caller was authorised
// for the namespace and the name in the path, so the run must have had both.
func (n *Node) serveRunLog(w http.ResponseWriter, req *http.Request, present *corev1.Pod) error {
	query, name := req.URL.Query(), req.PathValue("name")
	opts, err := logOptions(req, name)
	if err != nil {
		return err
	}
	attempt, err := strconv.ParseInt(query.Get(logapi.AttemptParam), 10, 32)
	if err != nil {
		return badRequest("%s must be a whole number, not %q", logapi.AttemptParam, query.Get(logapi.AttemptParam))
	}
	run := logapi.Run{
		Pod: logapi.Pod{Name: name, UID: types.UID(query.Get(logapi.UIDParam))}, Container: opts.Container, Attempt: int32(attempt),
	}
	if present != nil && present.UID == run.Pod.UID {
		if run.Container, err = chooseContainer(present, run.Container); err != nil {
			return err
		}
	} else if !n.Runtime.Capabilities().LogKeeper.HasLog(req.PathValue("namespace"), run) {
		return apierrors.NewNotFound(corev1.Resource("pods"), name)
	}
	n.copyLog(w, req, run, opts)
	return nil
}
