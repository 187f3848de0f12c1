package aggregated

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"log/slog"
	"maps"
	"net"
	"net/http"
	"net/http/httputil"
	"slices"
	"strconv"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/client-go/transport"
	registrationv1 "k8s.io/kube-aggregator/pkg/apis/apiregistration/v1"

	"github.com/wherry-k8s/wherry/internal/api"
	"github.com/wherry-k8s/wherry/internal/base/apistatus"
	"github.com/wherry-k8s/wherry/internal/server/proxy"
)

// backend is the way to the server of one spec of an APIService.
type backend struct {
	*Servers
	service   *apiService
	transport *http.Transport
	badBundle error
	life      context.Context
	stop      context.CancelFunc

	// These are guarded by Servers.mu. offer is nil until a check has passed.
	condition registrationv1.APIServiceCondition
	offer     *offer
}

// Keys in a request's context.
type (
	callerKey struct{}
	dialKey   struct{}
)

func (s *Servers) newBackend(service *apiService) *backend {
	b, spec := &backend{Servers: s, service: service}, &service.Spec
	b.life, b.stop = context.WithCancel(s.life)
	config := &tls.Config{
		ServerName: spec.Service.Name + "." + spec.Service.Namespace + ".svc", InsecureSkipVerify: spec.InsecureSkipTLSVerify,
		MinVersion: tls.VersionTLS12, GetClientCertificate: s.cfg.Authority.Presenting(clientName),
	}
	if len(spec.CABundle) > 0 {
		config.RootCAs = x509.NewCertPool()
		if !config.RootCAs.AppendCertsFromPEM(spec.CABundle) {
			b.badBundle = errors.New("caBundle holds no certificate in PEM")
		}
	}
	// It speaks HTTP/1.1, which alone can be upgraded, and pools connections by endpoint.
	b.transport = &http.Transport{
		DialContext:     func(ctx context.Context, _, _ string) (net.Conn, error) { return ctx.Value(dialKey{}).(dial)(ctx) },
		TLSClientConfig: config, TLSHandshakeTimeout: 10 * time.Second, ResponseHeaderTimeout: time.Minute,
		IdleConnTimeout: 90 * time.Second, MaxIdleConnsPerHost: 8, MaxResponseHeaderBytes: 256 << 10, DisableCompression: true,
	}
	return b
}

func (b *backend) close() {
	b.stop()
	b.closing.Go(b.transport.CloseIdleConnections) // which may wait for a peer, and the store's lock may be held
}

// path returns where the group version is served, such as "apis/example.com/v1".
func (b *backend) path() string { return "apis/" + groupVersion(b.service).String() }

// RoundTrip sends a request to one of the Service's endpoints, in the name of the caller in its context.
func (b *backend) RoundTrip(r *http.Request) (*http.Response, error) {
	ref, caller := b.service.Spec.Service, r.Context().Value(callerKey{}).(user.Info)
	address, dial, err := b.cfg.Resolve(ref.Namespace, ref.Name, *ref.Port)
	if err = errors.Join(b.badBundle, err); err != nil {
		return nil, err
	}
	r = r.Clone(context.WithValue(r.Context(), dialKey{}, dial))
	r.URL.Scheme, r.URL.Host = "https", address
	r.Host = net.JoinHostPort(b.transport.TLSClientConfig.ServerName, strconv.Itoa(int(*ref.Port)))
	transport.SetAuthProxyHeaders(r, caller.GetName(), caller.GetUID(), caller.GetGroups(), caller.GetExtra())
	return b.transport.RoundTrip(r)
}

// serve passes a client's request on.
func (b *backend) serve(c *api.Call) (err error) {
	// HTTP drops the spaces around a header's value, which would turn "system:masters " into another group.
	padded := func(name string) bool { return name != strings.TrimSpace(name) }
	if padded(c.User.GetName()) || slices.ContainsFunc(c.User.GetGroups(), padded) {
		return apierrors.NewBadRequest("a user or group whose name begins or ends with a space cannot be named to an extension server")
	}
	ctx, cancel := context.WithCancel(context.WithValue(c.Context(), callerKey{}, c.User))
	defer cancel()
	defer context.AfterFunc(b.life, cancel)()
	(&httputil.ReverseProxy{
		Rewrite: func(r *httputil.ProxyRequest) {
			// The path goes as it was decoded, so that the server reads it as it was authorized.
			r.Out.URL.RawPath, r.Out.URL.RawQuery = "", r.In.URL.RawQuery
			if !c.Info.IsResourceRequest {
				r.Out.URL.RawQuery = "" // An OpenAPI document's hash that has grown old would draw a redirect.
			}
			r.SetXForwarded()
			api.DropCredentials(r.Out.Header)
			maps.DeleteFunc(r.Out.Header, func(name string, _ []string) bool { return strings.HasPrefix(name, "X-Remote-") })
		},
		Transport: b, FlushInterval: -1,
		ModifyResponse: func(answer *http.Response) error {
			if answer.StatusCode/100 == 3 && answer.Header.Get("Location") != "" {
				return errRedirect
			}
			c.Writer.Header().Del("Cache-Control") // The answer has its own.
			api.Confine(answer)
			return nil
		},
		ErrorHandler: func(_ http.ResponseWriter, _ *http.Request, failure error) {
			err = proxy.Unreachable(failure)
			if errors.Is(failure, errRedirect) {
				err = apistatus.Errorf(http.StatusBadGateway, "", "%v", failure)
			}
		},
		ErrorLog: slog.NewLogLogger(b.cfg.Log.Handler(), slog.LevelDebug),
	}).ServeHTTP(c.Writer, c.Request.WithContext(ctx))
	return err
}

// errRedirect stops an answer that would have the client take its credentials elsewhere.
var errRedirect = errors.New("the backend attempted to redirect this request, which is not permitted")
