package api_test

import (
	"crypto/x509"
	"crypto/x509/pkix"
	"net"
	"strings"
	"testing"
	"time"

	certificatesv1 "k8s.io/api/certificates/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/cert"

	"github.com/wherry-k8s/wherry/internal/auth/pki"
	"github.com/wherry-k8s/wherry/internal/nodeapi"
	"github.com/wherry-k8s/wherry/internal/server"
)

const (
	clientSigner  = certificatesv1.KubeAPIServerClientSignerName
	kubeletSigner = certificatesv1.KubeAPIServerClientKubeletSignerName
	servingSigner = certificatesv1.KubeletServingSignerName
)

// application is a request for a certificate of an hour. Its lists are separated by commas.
type application struct{ signer, name, groups, hosts, usages string }

func (c *cluster) requestCertificate(a application) (name string, keyPEM []byte, err error) {
	list := func(text string) []string { return strings.FieldsFunc(text, func(r rune) bool { return r == ',' }) }
	key, keyPEM, err := pki.NewKey()
	must(c.t, err)
	asked := &x509.CertificateRequest{Subject: pkix.Name{CommonName: a.name, Organization: list(a.groups)}}
	asked.ExtraExtensions = []pkix.Extension{{Id: []int{2, 5, 29, 19}, Value: []byte{0x30, 3, 1, 1, 0xff}}} // to be an authority
	for _, host := range list(a.hosts) {
		if ip := net.ParseIP(host); ip != nil {
			asked.IPAddresses = append(asked.IPAddresses, ip)
		} else {
			asked.DNSNames = append(asked.DNSNames, host)
		}
	}
	r := &certificatesv1.CertificateSigningRequest{ObjectMeta: metav1.ObjectMeta{GenerateName: "r-"}}
	r.Spec.SignerName, r.Spec.Request, r.Spec.ExpirationSeconds = a.signer, ok(cert.MakeCSRFromTemplate(key, asked)), new(int32(3600))
	for _, usage := range list(a.usages) {
		r.Spec.Usages = append(r.Spec.Usages, certificatesv1.KeyUsage(usage))
	}
	r, err = c.CertificatesV1().CertificateSigningRequests().Create(c.t.Context(), r, create)
	return r.Name, keyPEM, err
}

// decide adds a condition to a request, unless that is empty, and returns its status once the signer has seen that.
func (c *cluster) decide(name, condition string) certificatesv1.CertificateSigningRequestStatus {
	if condition != "" {
		c.patch("/apis/certificates.k8s.io/v1/certificatesigningrequests/"+name+"/approval", mergePatch,
			`{"status":{"conditions":[{"type":"`+condition+`","status":"True"}]}}`).want(200)
	}
	c.settle()
	return ok(c.CertificatesV1().CertificateSigningRequests().Get(c.t.Context(), name, get)).Status
}

func (c *cluster) withIssued(a application) (*cluster, *x509.Certificate) {
	name, key, err := c.requestCertificate(a)
	must(c.t, err)
	status := c.decide(name, "Approved")
	if status.Certificate == nil {
		c.t.Fatalf("%+v was not signed: %+v", a, status.Conditions)
	}
	holder := c.as(func(cfg *rest.Config) { cfg.CertData, cfg.KeyData = status.Certificate, key })
	return holder, ok(cert.ParseCertsPEM(status.Certificate))[0]
}

func TestAnApprovedRequestGivesAWorkingClient(t *testing.T) {
	c := startFull(t)
	ann := application{signer: clientSigner, name: "ann", groups: "crew", usages: "client auth"}
	client, issued := c.withIssued(ann)
	if life := issued.NotAfter.Sub(issued.NotBefore); life != 65*time.Minute || issued.IsCA {
		t.Errorf("the certificate lasts %s, and IsCA is %t", life, issued.IsCA)
	}
	client.post("/apis/authentication.k8s.io/v1/selfsubjectreviews", "{}").want(201, `"username":"ann"`, `["crew","system:authenticated"]`)
	client.get(secrets).want(403)
	c.post(roleBindings, binding("ann", "ClusterRole", "edit", "ann")).want(201)
	client.get(secrets).want(200)

	c.clock.Advance(48 * time.Hour)
	client, _ = c.withIssued(ann)
	client.get(secrets).want(200)

	foreign := application{signer: "example.com/ours", name: "ann", usages: "client auth"}
	for condition, a := range map[string]application{"": ann, "Denied": ann, "Approved": foreign} {
		name, _, err := c.requestCertificate(a)
		must(t, err)
		if status := c.decide(name, condition); status.Certificate != nil || len(status.Conditions) > 1 {
			t.Errorf("a request to %s with the condition %q came to %+v", a.signer, condition, status)
		}
	}
}

func TestKubeletSigners(t *testing.T) {
	c := startFull(t)
	node, _ := c.withIssued(application{kubeletSigner, "system:node:far", "system:nodes", "", "digital signature,client auth"})
	node.post("/api/v1/nodes", "metadata: {name: far}").want(201)
	node.get(secrets).want(403)
	node.get(nodeapi.FeedPath).want(403) // it has not joined
	node.patch("/api/v1/nodes/far", mergePatch, `{"metadata":{"annotations":{"wherry/node-key":"mine"}}}`).want(403)

	server, issued := c.withIssued(application{
		servingSigner, "system:node:far", "system:nodes", "far,192.0.2.1", "digital signature,server auth",
	})
	roots := x509.NewCertPool()
	roots.AddCert(c.server.Authority.Certificate())
	must(t, failure(issued.Verify(x509.VerifyOptions{Roots: roots, DNSName: "far"})), issued.VerifyHostname("192.0.2.1"))
	server.get("/version").want(401)
}

func TestSignersRefuse(t *testing.T) {
	masters := application{clientSigner, "ann", "crew,system:masters", "", "client auth"}
	_, _, err := start(t).requestCertificate(masters)
	wantError(t, err, apierrors.IsForbidden, "signer with system:masters group is not allowed")

	c := startWith(t, server.Config{Without: []string{"CertificateSubjectRestriction"}})
	const node, nodes = "system:node:a", "system:nodes"
	const asClient, asServer = "digital signature,client auth", "digital signature,server auth"
	for a, why := range map[application]string{
		masters: "system:masters",
		{clientSigner, node, nodes + ",wherry:node-key:00", "", asClient}:  "only joining",
		{clientSigner, "ann", "", "", "digital signature"}:                 `"client auth" is required`,
		{clientSigner, "ann", "", "kubernetes", "client auth,server auth"}: `"server auth" is not allowed`,
		{clientSigner, "ann", "", "", "client auth,cert sign"}:             `"cert sign" is not allowed`,
		{kubeletSigner, node, nodes + ",system:masters", "", asClient}:     "organization",
		{kubeletSigner, node, nodes + ",wherry:node-key:00", "", asClient}: "organization",
		{kubeletSigner, "ann", nodes, "", asClient}:                        "common name",
		{kubeletSigner, node, nodes, "a", asClient}:                        "subjectAltNames",
		{servingSigner, node, nodes, "", asServer}:                         "subjectAltName is required",
		{servingSigner, node, nodes, "a", asServer + ",client auth"}:       `"client auth" is not allowed`,
		{servingSigner, node, nodes, "a,KUBERNETES", asServer}:             "the API server",
		{servingSigner, node, nodes, "*.default.svc", asServer}:            "the API server",
		{servingSigner, node, nodes, "10.96.0.1", asServer}:                "the API server",
	} {
		name, _, err := c.requestCertificate(a)
		must(t, err)
		status := c.decide(name, "Approved")
		if last := status.Conditions[len(status.Conditions)-1]; status.Certificate != nil || !strings.Contains(last.Message, why) {
			t.Errorf("%+v came to %+v, want a failure for %q", a, status, why)
		}
	}
}
