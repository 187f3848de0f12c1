package server

import (
	"net/http"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wherry-k8s/wherry/internal/api"
	"github.com/wherry-k8s/wherry/internal/auth/rbac"
	"github.com/wherry-k8s/wherry/internal/base/apistatus"
	"github.com/wherry-k8s/wherry/internal/datadir"
	"github.com/wherry-k8s/wherry/internal/server/backup"
)

// turnPatience is how long a full backup or a restore waits for another, whose client may have just gone.
const turnPatience = 10 * time.Second

func (p *Plane) backupRoutes() map[string]api.Route {
	turn := make(chan struct{}, 1)
	inTurn := func(serve func(*api.Call) error) func(*api.Call) error {
		return func(c *api.Call) error {
			select {
			case turn <- struct{}{}:
				defer func() { <-turn }()
				return serve(c)
			case <-c.Context().Done():
			case <-time.After(turnPatience):
			}
			return apistatus.Errorf(http.StatusConflict, metav1.StatusReasonConflict, "another full backup or restore is running")
		}
	}
	return map[string]api.Route{
		"GET /" + backup.Route:         forAdministrators(p.serveBackup),
		"GET /" + backup.FullRoute:     forAdministrators(inTurn(p.serveFullBackup)),
		"POST /" + backup.RestoreRoute: forAdministrators(inTurn(p.serveRestore)),
	}
}

// forAdministrators makes a route that no role can grant, since many allow reading every path.
func forAdministrators(serve func(*api.Call) error) api.Route {
	return api.Route{Streams: true, Serve: func(c *api.Call) error {
		if !rbac.Privileged(c.User) {
			return apistatus.Errorf(http.StatusForbidden, metav1.StatusReasonForbidden,
				"a backup holds the cluster's keys, and only the group system:masters may take or restore one")
		}
		return serve(c)
	}}
}

func (p *Plane) serveBackup(c *api.Call) error {
	c.Writer.Header().Set("Content-Type", "application/octet-stream")
	if backup.Write(c.Writer, p.Store.Durable(), p.Registry.Catalog) != nil {
		panic(http.ErrAbortHandler) // the answer has begun, and must not look whole
	}
	return nil
}

func (p *Plane) cluster() backup.Cluster {
	c := backup.Cluster{Registry: p.Registry, Nodes: p.Hub}
	if name, kept := datadir.Dir(p.cfg.DataDir).NodeName(); kept && p.cfg.DataDir != "" {
		c.OwnNode = name
	}
	return c
}

func (p *Plane) serveFullBackup(c *api.Call) error {
	c.Writer.Header().Set("Content-Type", "application/octet-stream")
	if err := p.cluster().Backup(c.Context(), c.Writer, c.Query().Has(backup.KeepGoing)); err != nil {
		p.cfg.Log.Warn("a full backup has failed", "error", err) // the archive tells the client
	}
	return nil
}

func (p *Plane) serveRestore(c *api.Call) error {
	report, err := p.cluster().Restore(c.Context(), c.Request.Body, c.Query().Get(backup.Node))
	if err != nil {
		return apistatus.Errorf(http.StatusUnprocessableEntity, metav1.StatusReasonInvalid, "%v", err)
	}
	return c.SendJSON(report)
}
