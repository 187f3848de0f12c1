package remote

import (
	"net/http"

	"github.com/wherry-k8s/wherry/internal/nodeapi"
)

// routeBackups adds the routes by which a server saves and restores the node's files.
func routeBackups(mux *http.ServeMux, agent nodeapi.Agent) {
	mux.HandleFunc("POST "+nodeapi.BackupPath, func(w http.ResponseWriter, r *http.Request) {
		var req nodeapi.BackupRequest
		if readRequest(w, r, &req) {
			_ = agent.Backup(r.Context(), w, req) // the archive says what went wrong
		}
	})
	mux.HandleFunc("POST "+nodeapi.RestorePath, func(w http.ResponseWriter, r *http.Request) {
		if err := agent.Restore(r.Context(), r.Body); err != nil {
			http.Error(w, err.Error(), http.StatusInternalServerError)
		}
	})
}
