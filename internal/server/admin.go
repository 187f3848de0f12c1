package server

import (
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

// IssueAdmin makes the administrator's credential, and keeps it and the kubeconfig fresh. It follows Serve.
func (f *Front) IssueAdmin() error {
	// Renewals go by the date, as certificates do, and count from before the last one: the date may jump during it.
	date := func() time.Time { return f.cfg.Clock.Now().Round(0) }
	issued := date()
	if err := f.renewAdmin(); err != nil {
		return err
	}
	due := make(chan struct{}, 1)
	alarm := f.cfg.Clock.NewAlarm(func() { due <- struct{}{} })
	alarm.Set(issued.Add(pki.Lifetime / 2))
	f.running.Go(func() {
		defer alarm.Stop()
		for {
			select {
			case <-f.life.Done():
				return
			case <-due:
			}
			began, wait := date(), pki.Lifetime/2
			if err := f.renewAdmin(); err != nil {
				f.cfg.Log.Error("cannot renew the kubeconfig", "error", err)
				wait = time.Hour
			}
			alarm.Set(began.Add(wait))
		}
	})
	return nil
}

func (f *Front) renewAdmin() error {
	pair, err := f.authority.Client("admin", user.SystemPrivilegedGroup)
	if err != nil {
		return err
	}
	f.admin.Store(&pair)
	for _, path := range f.cfg.kubeconfigs() {
		if err := kubeconfig.Write(path, f.RESTConfig()); err != nil {
			return err
		}
	}
	return nil
}

// RESTConfig returns the administrator's client configuration, with no rate limit.
func (f *Front) RESTConfig() *rest.Config {
	credential := f.admin.Load()
	return &rest.Config{
		Host: f.URL(), QPS: -1,
		TLSClientConfig: rest.TLSClientConfig{CAData: f.authority.Cert, CertData: credential.Cert, KeyData: credential.Key},
	}
}
