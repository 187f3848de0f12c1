package envtest

import (
	"fmt"
	"log/slog"
	"os"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/wherry-k8s/wherry/internal/api"
)

// envtest discards what its servers print. So whatever the author must know goes to the
// test's own standard error, on the systems that have /proc, and into the API's answers.

const standIn = "Wherry, standing in for kube-apiserver: "

func tellTheAuthor(log *slog.Logger, text string) {
	parent, _ := os.Stat(fmt.Sprintf("/proc/%d/fd/2", os.Getppid()))
	own, _ := os.Stderr.Stat()
	log.Warn(text)
	// A file would be written at another offset than the test's, and one or the other would be lost.
	if parent == nil || parent.Mode().IsRegular() || os.SameFile(parent, own) {
		return
	}
	if stderr, err := os.OpenFile(fmt.Sprintf("/proc/%d/fd/2", os.Getppid()), os.O_WRONLY, 0); err == nil {
		_, _ = fmt.Fprintln(stderr, standIn+text)
		_ = stderr.Close()
	}
}

// warnAll puts the notices in the answer to each create, which client-go and controller-runtime log.
func warnAll(notices []string) api.Interceptor {
	return func(c *api.Call, serve func(*api.Call) error) error {
		for _, notice := range notices {
			if c.Info.Verb == "create" {
				c.Warn(standIn + notice)
			}
		}
		return serve(c)
	}
}

// refuseAll answers with the reason that the server could not start as it was asked
// to. It lets envtest's own checks pass, since that does not say why they failed.
func refuseAll(reason error) api.Interceptor {
	return func(c *api.Call, serve func(*api.Call) error) error {
		if !c.Info.IsResourceRequest || c.Info.Verb == "get" && c.Info.Path == "/api/v1/namespaces/default" {
			return serve(c)
		}
		return apierrors.NewBadRequest(standIn + reason.Error())
	}
}
