package api

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"net/http"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wherry-k8s/wherry/internal/auth/tokens"
	"github.com/wherry-k8s/wherry/internal/base/version"
	"github.com/wherry-k8s/wherry/internal/kinds/openapi"
)

const mediaText = "text/plain; charset=utf-8"

func (s *Server) serveNonResource(c *Call) error {
	if m := c.Request.Method; m != http.MethodGet && m != http.MethodHead {
		return errMethodNotAllowed()
	}
	path := strings.Trim(c.Request.URL.Path, "/")
	root, rest, _ := strings.Cut(path, "/")
	switch root {
	case "api", "apis":
		return s.serveDiscovery(c, root, rest)
	case "openapi":
		return s.serveOpenAPI(c, rest)
	case "debug":
		return serveProfile(c, strings.TrimPrefix(rest, "pprof/"))
	case "healthz", "livez", "readyz":
		return s.serveHealth(c, root, rest)
	}
	switch path {
	case "":
		paths := []string{"/api", "/apis", "/healthz", "/livez", "/metrics", "/openapi/v2", "/openapi/v3", "/readyz", "/version"}
		return c.SendJSON(metav1.RootPaths{Paths: paths})
	case "version":
		return c.SendJSON(version.Kubernetes())
	case "metrics":
		s.metrics.handler(s.Collector).ServeHTTP(c.Writer, c.Request)
		return nil
	case ".well-known/openid-configuration":
		return c.SendJSON(map[string]any{
			"issuer": tokens.Audience, "jwks_uri": "https://" + c.Request.Host + "/openid/v1/jwks",
			"response_types_supported": []string{"id_token"}, "subject_types_supported": []string{"public"},
			"id_token_signing_alg_values_supported": []string{"ES256"},
		})
	case "openid/v1/jwks":
		key, err := s.Tokens.PublicKey()
		if err != nil {
			return err
		}
		return c.SendJSON(map[string][]tokens.PublicKey{"keys": {key}})
	}
	return errNoRoute()
}

// serveHealth answers a probe. A server whose store refuses writes is alive but not ready.
func (s *Server) serveHealth(c *Call, probe, check string) error {
	if check != "" && check != "ping" && check != "store" {
		return errNoRoute()
	}
	if probe != "livez" && check != "ping" && s.store.Health() != nil {
		report := "[+]ping ok\n[-]store failed: reason withheld\n" + probe + " check failed\n"
		return c.send(http.StatusInternalServerError, mediaText, []byte(report))
	}
	if c.Query().Has("verbose") {
		return c.send(http.StatusOK, mediaText, []byte("[+]ping ok\n[+]store ok\n"+probe+" check passed\n"))
	}
	return c.send(http.StatusOK, mediaText, []byte("ok"))
}

func (s *Server) serveOpenAPI(c *Call, path string) error {
	extensions := s.Extensions()
	served := s.ownKinds(extensions)
	var foreignV2 []*openapi.Foreign
	var foreignV3 []string
	for _, e := range extensions {
		if e.V2 != nil {
			foreignV2 = append(foreignV2, e.V2)
		}
		if e.HasV3 {
			foreignV3 = append(foreignV3, e.path())
		}
	}
	var body []byte
	var err error
	contentType, protobuf := mediaJSON, strings.Contains(c.Request.Header.Get("Accept"), "+protobuf")
	switch group, isGroup := strings.CutPrefix(path, "v3/"); {
	case path == "v3":
		body, err = openapi.Index(served, foreignV3...)
	case path == "v2":
		if body, err = openapi.V2(served, foreignV2...); err == nil && protobuf {
			contentType = "application/com.github.proto-openapi.spec.v2.v1.0+protobuf"
			body, err = openapi.V2Protobuf(body)
		}
	case isGroup:
		if body, err = openapi.V3(served, group); body == nil && err == nil {
			return errNoRoute()
		} else if err == nil && protobuf {
			contentType = "application/com.github.proto-openapi.spec.v3.v1.0+protobuf"
			body, err = openapi.V3Protobuf(body)
		}
		if c.Query().Get("hash") == openapi.Hash(served, group) {
			c.Writer.Header().Set("Cache-Control", "public, immutable, max-age=31536000")
		}
	default:
		return errNoRoute()
	}
	if err != nil {
		return err
	}
	return c.sendTagged(contentType, body)
}

// SendJSON answers with a document that is no Kubernetes object.
func (c *Call) SendJSON(v any) error {
	body, err := json.MarshalIndent(v, "", "  ")
	if err != nil {
		return err
	}
	return c.send(http.StatusOK, mediaJSON, body)
}

// sendTagged sends a document with an ETag, unless the client has it already.
func (c *Call) sendTagged(contentType string, body []byte) error {
	tag := fmt.Sprintf(`"%X"`, sha256.Sum256(body))
	c.Writer.Header().Set("Etag", tag)
	c.Writer.Header().Set("Vary", "Accept")
	if c.Request.Header.Get("If-None-Match") == tag {
		return c.send(http.StatusNotModified, contentType, nil)
	}
	return c.send(http.StatusOK, contentType, body)
}
