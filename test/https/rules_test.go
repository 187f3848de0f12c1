package https_test

import (
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"net"
	"net/http"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wherry-k8s/wherry/internal/auth/pki"
	"github.com/wherry-k8s/wherry/internal/controller/https"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/test/pebble"
)

func annotated(in *networkingv1.Ingress, annotations map[string]string) *networkingv1.Ingress {
	in.Annotations = annotations
	return in
}

func TestNothingIsDoneUnlessAnIngressAsks(t *testing.T) {
	c := start(t, 1)
	c.point(app, www)
	c.add(annotated(auto("plain", "plain", app), nil))
	foreign := auto("foreign", "", www, "web.test")
	foreign.Spec.IngressClassName = new("other")
	c.add(foreign)
	c.wantCount("", 0)
	c.wantAnswer("http://"+app+challengePath+"token", nil, served)
	for key := range c.Store.Durable().All() {
		if strings.HasPrefix(key.Resource, "secrets") && key.Name != "keys" && key.Name != "front-proxy" ||
			strings.Contains(key.Name, "acme") {
			t.Errorf("%s was stored", key)
		}
	}
}

func TestStandingInForCertManager(t *testing.T) {
	c := start(t, 1)
	c.point(app, www, "a.example.com", "b.example.com")
	c.add(annotated(auto("app", "app", app), map[string]string{"cert-manager.io/cluster-issuer": "letsencrypt"}))
	c.add(annotated(auto("www", "www", www), map[string]string{"kubernetes.io/tls-acme": "true"}))
	c.wantHTTPS(app, www)

	const definitions = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
	ok(c.Discovery().RESTClient().Post().AbsPath(definitions).SetHeader("Content-Type", "application/yaml").Body([]byte(`
{apiVersion: apiextensions.k8s.io/v1, kind: CustomResourceDefinition, metadata: {name: certificates.cert-manager.io},
 spec: {group: cert-manager.io, scope: Namespaced, names: {kind: Certificate, plural: certificates},
   versions: [{name: v1, served: true, storage: true, schema: {openAPIV3Schema: {type: object}}}]}}`)).DoRaw(t.Context()))
	c.add(annotated(auto("a", "a", "a.example.com"), map[string]string{"cert-manager.io/issuer": "letsencrypt"}))
	c.wantCount(pebble.NewOrder, 2)
	c.wantAnswer("http://a.example.com"+challengePath+"token", nil, served)
	c.wantWhy(ns, "a", "has not been issued yet")
	c.add(auto("b", "", "b.example.com"))
	c.wantHTTPS("b.example.com")

	ok(c.Discovery().RESTClient().Delete().AbsPath(definitions, "certificates.cert-manager.io").DoRaw(t.Context()))
	c.wantHTTPS("a.example.com")
}

func TestWithAChartsAnnotations(t *testing.T) {
	c := start(t, 1)
	with := func(in *networkingv1.Ingress, name, value string) *networkingv1.Ingress {
		in.Annotations["nginx.ingress.kubernetes.io/"+name] = value
		return in
	}
	c.point(app, "private.example.com", "forced.example.com", "plain.example.com")

	t.Log("a challenge comes before a guard or a redirect")
	c.add(with(auto("private", "", "private.example.com"), "whitelist-source-range", "192.0.2.0/24"))
	c.wantAnswer("https://private.example.com/", c.authority.Roots, http.StatusForbidden)
	c.add(with(auto("forced", "", "forced.example.com"), "force-ssl-redirect", "true"))
	c.wantHTTPS("forced.example.com")

	c.add(with(auto("plain", "", "plain.example.com"), "ssl-redirect", "false"))
	c.wantAnswer("https://plain.example.com/", c.authority.Roots, served)
	c.wantAnswer("http://plain.example.com/", nil, served)

	t.Log("a host that its certificate lacks is not redirected")
	c.add(with(auto("shared", "shared", app, www), "proxy-body-size", "1m"))
	c.wantHTTPS(app)
	c.wantAnswer("http://"+www+"/", nil, served)
}

func TestASecretOfTheUsersIsNeverOverwritten(t *testing.T) {
	c := start(t, 1)
	c.point(app, www, "late.example.com")
	secrets := c.CoreV1().Secrets(ns)
	password := func(name string) *corev1.Secret {
		return ok(secrets.Create(t.Context(), &corev1.Secret{
			ObjectMeta: metav1.ObjectMeta{Name: name}, StringData: map[string]string{"password": "hunter2"},
		}, create))
	}
	kept := []*corev1.Secret{password("password")}
	c.add(auto("www", "password", www))
	c.wantCount("", 0)
	c.wantWhy(ns, "www", "which Wherry did not make")

	t.Log("nor one of Wherry's whose certificate the user has replaced")
	c.add(auto("web", "", app))
	own, edited := ok(c.Plane.Authority.Server([]string{app})), c.secret(ns, appSecret).DeepCopy()
	edited.Data = map[string][]byte{"tls.crt": own.Cert, "tls.key": own.Key}
	kept = append(kept, ok(secrets.Update(t.Context(), edited, metav1.UpdateOptions{})))

	t.Log("nor one that appears during the order")
	c.authority.Detour(pebble.Finalize, func(w http.ResponseWriter, req *http.Request) {
		password("late")
		c.authority.ServeHTTP(w, req)
	})
	c.add(auto("late", "late", "late.example.com"))
	c.wantCount(pebble.Certificate, 2)
	if late := c.secret(ns, "late"); len(late.Data) != 1 {
		t.Errorf("the Secret has %d keys", len(late.Data))
	}

	c.advance(360 * day)
	for _, secret := range kept {
		if c.secret(ns, secret.Name).ResourceVersion != secret.ResourceVersion {
			t.Errorf("%s was changed", secret.Name)
		}
	}
	c.wantWhy(ns, "web", "which Wherry did not make", "ends at")
}

func TestARefusedSecretCostsOneOrder(t *testing.T) {
	c := start(t, 1)
	c.point(app)
	quota := &corev1.ResourceQuota{Spec: corev1.ResourceQuotaSpec{Hard: corev1.ResourceList{"secrets": resource.MustParse("0")}}}
	quota.Name = "none"
	ok(c.CoreV1().ResourceQuotas(ns).Create(t.Context(), quota, create))
	c.add(auto("web", "", app))
	c.advance(2 * time.Hour)
	c.wantWhy(ns, "web", "exceeded quota")
	ok(0, c.CoreV1().ResourceQuotas(ns).Delete(t.Context(), "none", metav1.DeleteOptions{}))
	c.wantHTTPS(app)
	c.wantCount(pebble.NewOrder, 1)
}

func TestANamespaceGetsNoKeyForAnothersHost(t *testing.T) {
	c := start(t, 1)
	c.point(app, "a.shop.example.com")
	c.add(annotated(auto("owner", "", app, "*.shop.example.com", "web.test"), nil))
	c.advance(2 * time.Second)
	ok(c.CoreV1().Namespaces().Create(t.Context(), &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: "another"}}, create))
	for _, host := range []string{app, "a.shop.example.com", "web.test"} {
		in := auto(host, "", host)
		in.Namespace = "another"
		c.add(in)
		if c.secret("another", host+"-tls") != nil {
			t.Fatalf("it got a key for %s", host)
		}
		if !strings.Contains(c.events(), host+": an older Ingress of another namespace") {
			t.Errorf("the events say:\n%s", c.events())
		}
	}
	c.wantCount("", 0)

	t.Log("nor by giving the host to an Ingress that is older")
	c.advance(2 * time.Second)
	c.add(annotated(auto("younger", "", "young.test"), nil))
	older := ok(c.NetworkingV1().Ingresses("another").Get(t.Context(), "web.test", metav1.GetOptions{}))
	older.Spec.Rules[0].Host = "young.test"
	ok(c.NetworkingV1().Ingresses("another").Update(t.Context(), older, metav1.UpdateOptions{}))
	c.advance(time.Second)
	if c.secret("another", "young.test-tls") != nil || !strings.Contains(c.events(), "young.test: an older Ingress of another namespace") {
		t.Errorf("it got a key, or the events say:\n%s", c.events())
	}

	t.Log("nor can it have the nodes answer for an account of its own")
	forged := &corev1.ConfigMap{Data: map[string]string{"host": app, "thumbprint": "mine"}}
	forged.Name = "wherry-acme." + app
	ok(c.CoreV1().ConfigMaps("another").Create(t.Context(), forged, create))
	c.wantAnswer("http://"+app+challengePath+"token", nil, served)

	ok(0, c.NetworkingV1().Ingresses(ns).Delete(t.Context(), "owner", metav1.DeleteOptions{}))
	c.wantHTTPS(app)
}

func TestRemedies(t *testing.T) {
	c := start(t, 1)
	c.acme = https.ACME{Directory: c.authority.Directory}
	c.restart()
	c.add(auto("web", "", app))
	c.wantWhy(ns, "web", "Remedy:start it with --acme-email")
	c.wantCount("", 0)
	ok(0, c.CoreV1().Events(ns).DeleteCollection(t.Context(), metav1.DeleteOptions{}, metav1.ListOptions{}))
	c.settle()
	c.wantWhy(ns, "web", "--acme-email")
	c.add(auto("wild", "", "*.example.org"))
	c.wantWhy(ns, "wild", "a wildcard", "a certificate of your own")
	c.add(auto("mixed", "mixed", www, "web.test"))
	c.wantWhy(ns, "mixed", "web.test: a local name cannot share", "also "+www)

	c.acme.Email = "admin@example.com"
	c.restart()
	c.wantWhy(ns, "web", "unknown authority", "--acme-ca-file")
}

func TestLocalAuthority(t *testing.T) {
	onOneNodeAndThree(t, func(t *testing.T, c *cluster) {
		hosts := []string{"localhost", "a.localhost", "b.internal", "c.d.test", "e.home.arpa"}
		c.add(auto("web", "", hosts...))
		roots := x509.NewCertPool()
		roots.AppendCertsFromPEM(c.secret(ns, "localhost-tls").Data["ca.crt"])
		for _, host := range hosts {
			c.wantAnswer("https://"+host+"/", roots, served)
			c.wantAnswer("http://"+host+"/", nil, "308 https://"+host+"/")
		}

		t.Log("it renews, and is the same after a restart")
		first := c.leaf("localhost-tls")
		c.restart()
		c.advance(59 * day)
		if !c.leaf("localhost-tls").Equal(first) {
			t.Error("it renewed early")
		}
		c.advance(2 * day)
		ok(c.leaf("localhost-tls").Verify(x509.VerifyOptions{Roots: roots, CurrentTime: time.Now().Add(140 * day)}))
		c.wantCount("", 0)
	})
}

func TestTheLocalAuthorityCanVouchForNothingPublic(t *testing.T) {
	c := start(t, 1)
	c.add(auto("web", "", "web.test"))
	keys := kinds.ClusterSecrets.Get(c.Store.Durable(), "", "local-authority").Data
	stolen, roots := ok(tls.X509KeyPair(keys["tls.crt"], keys["tls.key"])), x509.NewCertPool()
	roots.AddCert(stolen.Leaf)
	verify := func(template x509.Certificate) error {
		key, _, err := pki.NewKey()
		ok(0, err)
		template.NotAfter = time.Now().Add(day)
		leaf := ok(x509.ParseCertificate(ok(x509.CreateCertificate(rand.Reader, &template, stolen.Leaf, key.Public(), stolen.PrivateKey))))
		_, err = leaf.Verify(x509.VerifyOptions{Roots: roots})
		return err
	}
	ok(0, verify(x509.Certificate{DNSNames: []string{"other.test"}}))
	for _, template := range []x509.Certificate{
		{DNSNames: []string{app}}, {DNSNames: []string{"contest"}}, {DNSNames: []string{"in-addr.arpa"}},
		{IPAddresses: []net.IP{net.ParseIP("192.0.2.1")}}, {IPAddresses: []net.IP{net.ParseIP("2001:db8::1")}},
	} {
		invalid, _ := errors.AsType[x509.CertificateInvalidError](verify(template))
		if invalid.Reason != x509.CANotAuthorizedForThisName {
			t.Errorf("%v %v: got %v", template.DNSNames, template.IPAddresses, verify(template))
		}
	}
}
