package remote

import (
	"context"
	"encoding/json"
	"io"
	"net/http"

	"github.com/wherry-k8s/wherry/internal/nodeapi"
)

// serveDial joins a tunnel to a port of a pod or the node, until either closes or life ends.
func serveDial(life context.Context, agent nodeapi.Agent) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		var to nodeapi.Destination
		if !readRequest(w, r, &to) {
			return
		}
		pod, err := agent.Dial(r.Context(), to)
		if err != nil {
			w.WriteHeader(http.StatusBadGateway)
			_, _ = io.WriteString(w, err.Error())
			return
		}
		defer pod.Close()
		server, err := nodeapi.AcceptUpgrade(w)
		if err != nil {
			return
		}
		defer server.Close()
		defer context.AfterFunc(life, func() { _ = server.Close() })()
		go func() {
			defer pod.Close()
			_, _ = io.Copy(pod, server)
			_, _ = io.Copy(io.Discard, server) // A pod that has stopped reading may still be answering.
		}()
		_, _ = io.Copy(server, pod)
	}
}

// readRequest decodes a request's JSON, or else answers it. It reads the body
// to its end, after which a closed tunnel ends the request's context.
func readRequest(w http.ResponseWriter, r *http.Request, into any) bool {
	body, err := io.ReadAll(r.Body)
	if err == nil {
		err = json.Unmarshal(body, into)
	}
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
	}
	return err == nil
}
