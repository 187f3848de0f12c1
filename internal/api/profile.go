package api

import (
	"bytes"
	"net/http"
	"runtime/pprof"
	"strconv"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
)

// serveProfile answers /debug/pprof/NAME. Importing net/http/pprof would add its
// routes to the default server of every program that embeds a cluster.
func serveProfile(c *Call, name string) error {
	var out bytes.Buffer
	if name == "profile" {
		seconds, err := strconv.Atoi(c.Query().Get("seconds"))
		if err != nil || seconds < 1 || seconds > 50 {
			return apierrors.NewBadRequest("seconds must be from 1 to 50")
		}
		if err := pprof.StartCPUProfile(&out); err != nil {
			return err
		}
		select {
		case <-time.After(time.Duration(seconds) * time.Second):
		case <-c.Context().Done():
		}
		pprof.StopCPUProfile()
	} else if profile := pprof.Lookup(name); profile == nil {
		return errNoRoute()
	} else if err := profile.WriteTo(&out, 0); err != nil {
		return err
	}
	return c.send(http.StatusOK, "application/octet-stream", out.Bytes())
}
