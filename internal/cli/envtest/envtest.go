// Package envtest lets Wherry stand in for the two programs that controller-runtime's envtest starts.
package envtest

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"k8s.io/client-go/util/cert"

	"github.com/wherry-k8s/wherry/internal/node/simulated"
	"github.com/wherry-k8s/wherry/internal/server"
)

// Program returns the stand-in for the named program, or nil. It runs until ctx ends.
func Program(name string) func(ctx context.Context, args []string, log *slog.Logger) error {
	switch name {
	case "etcd":
		return etcd
	case "kube-apiserver":
		return apiServer
	}
	return nil
}

// flags are a command line's values by name. Reading one removes it, so what is left was not understood.
type flags map[string][]string

func parseFlags(args []string) flags {
	f := flags{}
	for i := 0; i < len(args); i++ {
		name, value, joined := strings.Cut(strings.TrimLeft(args[i], "-"), "=")
		if !joined && i+1 < len(args) && !strings.HasPrefix(args[i+1], "-") {
			i++
			value = args[i]
		}
		f[name] = append(f[name], value)
	}
	return f
}

// take returns a flag's last value.
func (f flags) take(name string) (value string) {
	if values := f[name]; len(values) > 0 {
		value = values[len(values)-1]
	}
	delete(f, name)
	return value
}

// takeList returns the items of a flag that may be repeated, or hold commas.
func (f flags) takeList(name string) []string {
	defer delete(f, name)
	return strings.FieldsFunc(strings.Join(f[name], ","), func(r rune) bool { return r == ',' })
}

// etcd only answers the health check. The API server keeps its objects itself.
func etcd(ctx context.Context, args []string, _ *slog.Logger) error {
	first, _, _ := strings.Cut(parseFlags(args).take("listen-client-urls"), ",")
	address, err := url.Parse(first)
	if err != nil || address.Host == "" {
		return fmt.Errorf("--listen-client-urls must be a URL, and is %q", first)
	}
	routes := http.NewServeMux()
	routes.HandleFunc("GET /health", func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, `{"health":"true"}`) })
	web := &http.Server{Addr: address.Host, Handler: routes, ReadHeaderTimeout: 10 * time.Second}
	defer context.AfterFunc(ctx, func() { _ = web.Close() })()
	if err := web.ListenAndServe(); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}

func apiServer(ctx context.Context, args []string, log *slog.Logger) error {
	f := parseFlags(args)
	cfg, err := configureListener(f)
	if err != nil {
		return err
	}
	cfg.Log = log
	s, err := startAsAsked(ctx, cfg, f)
	if err != nil {
		// If this program ended, envtest would report a timeout, and no reason.
		tellTheAuthor(log, err.Error())
		cfg.Controllers, cfg.Intercept = []string{"none"}, refuseAll(err)
		if s, err = server.Start(ctx, cfg); err != nil {
			return err
		}
	}
	<-ctx.Done()
	return s.Close()
}

func startAsAsked(ctx context.Context, cfg server.Config, f flags) (*server.Server, error) {
	cfg.ServiceCIDR, _, _ = strings.Cut(f.take("service-cluster-ip-range"), ",")
	cfg.NodePorts = f.take("service-node-port-range")
	notices := configureAdmission(&cfg, f)
	apis, err := parseRuntimeConfig(f.takeList("runtime-config"))
	if err != nil {
		return nil, err
	}
	if len(apis) > 0 {
		cfg.Unserved = apis.turnsOff
	}
	notices = slices.Concat(notices, apis.notices(), ignoredFlags(f))
	if err := configureControllers(&cfg); err != nil {
		return nil, err
	}
	if len(notices) > 0 {
		cfg.Intercept = warnAll(notices)
	}
	for _, notice := range notices {
		tellTheAuthor(cfg.Log, notice)
	}
	return server.Start(ctx, cfg)
}

func configureListener(f flags) (cfg server.Config, err error) {
	cfg.Listen = net.JoinHostPort(cmp.Or(f.take("bind-address"), "127.0.0.1"), cmp.Or(f.take("secure-port"), "6443"))
	certFile, keyFile := f.take("tls-cert-file"), f.take("tls-private-key-file")
	if dir := f.take("cert-dir"); dir != "" && certFile == "" {
		certFile, keyFile = filepath.Join(dir, "apiserver.crt"), filepath.Join(dir, "apiserver.key")
	}
	if certFile != "" {
		pair, err := tls.LoadX509KeyPair(certFile, keyFile)
		if err != nil {
			return cfg, fmt.Errorf("reading the serving certificate: %w", err)
		}
		cfg.Certificate = &pair
	}
	if path := f.take("client-ca-file"); path != "" {
		if cfg.ClientCAs, err = cert.CertsFromFile(path); err != nil {
			return cfg, fmt.Errorf("reading --client-ca-file: %w", err)
		}
	}
	return cfg, nil
}

func configureControllers(cfg *server.Config) (err error) {
	cfg.Controllers = strings.Split(cmp.Or(os.Getenv("WHERRY_CONTROLLERS"), "none"), ",")
	if err := cfg.CheckControllers(); err != nil {
		return fmt.Errorf("WHERRY_CONTROLLERS: %w", err)
	}
	nodes := 1
	if cfg.Controllers[0] == "none" {
		nodes = 0
	}
	if text := os.Getenv("WHERRY_NODES"); text != "" {
		if nodes, err = strconv.Atoi(text); err != nil {
			return fmt.Errorf("WHERRY_NODES must be a number, and is %q", text)
		}
	}
	if nodes != 0 {
		cfg.Nodes = simulated.Factory(nodes, nil)
	}
	return nil
}
