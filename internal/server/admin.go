package server

import (
	"net/netip"
	"slices"
	"time"

	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/client-go/rest"

	"github.com/wherry-k8s/wherry/internal/auth/pki"
	"github.com/wherry-k8s/wherry/internal/kubeconfig"
)

// kubeconfigs returns the files to write. The one that the user waits for comes last.
func (cfg Config) kubeconfigs() (paths []string) {
	if cfg.DataDir != "" {
		paths = append(paths, KubeconfigFile(cfg.DataDir))
	}
	if cfg.Kubeconfig != "" {
		paths = append(paths, cfg.Kubeconfig)
	}
	return slices.Compact(paths)
}

// IssueAdmin makes the administrator's credential, and keeps the kubeconfig's fresh. It follows Serve.
func (f *Front) IssueAdmin() (err error) {
	issue := func() (pki.Pair, error) {
		pair, err := f.authority.Client("admin", user.SystemPrivilegedGroup)
		for _, path := range f.cfg.kubeconfigs() {
			if err == nil {
				err = kubeconfig.Write(path, f.restConfig(pair))
			}
		}
		return pair, err
	}
	if f.admin, err = issue(); err != nil || len(f.cfg.kubeconfigs()) == 0 {
		return err
	}
	f.running.Go(func() {
		// Timers stand still while a host sleeps and know nothing of a reset clock, so look at the date.
		check := time.NewTicker(time.Hour)
		defer check.Stop()
		for issued := time.Now().Round(0); f.life.Err() == nil; {
			select {
			case <-f.life.Done():
			case <-check.C:
			}
			if time.Since(issued) < pki.Lifetime/2 {
				continue
			}
			if _, err := issue(); err != nil {
				f.cfg.Log.Error("cannot renew the kubeconfig", "error", err)
			} else {
				issued = time.Now().Round(0)
			}
		}
	})
	return nil
}

// RESTConfig returns the administrator's client configuration, with no rate limit.
func (f *Front) RESTConfig() *rest.Config { return f.restConfig(f.admin) }

func (f *Front) restConfig(credential pki.Pair) *rest.Config {
	address := f.address
	if address.Addr().IsUnspecified() {
		address = netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, 0, 0, 1}), address.Port())
	}
	return &rest.Config{
		Host: "https://" + address.String(), QPS: -1,
		TLSClientConfig: rest.TLSClientConfig{CAData: f.authority.Cert, CertData: credential.Cert, KeyData: credential.Key},
	}
}
