// Package pki is the cluster's certificate authority.
//
// Every certificate of its own is valid from 1970, and the authority never expires, so that
// a host whose clock jumps, or that was off for years, needs only new leaves.
package pki

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"fmt"
	"net"
	"sync"
	"time"

	"k8s.io/client-go/util/keyutil"

	"github.com/wherry-k8s/wherry/internal/base/clock"
)

// Lifetime is how long a leaf certificate lasts. Holders renew it when half is left.
const Lifetime = 365 * 24 * time.Hour

// Pair is a certificate and its key, in PEM.
type Pair struct{ Cert, Key []byte }

// Authority issues certificates.
type Authority struct {
	Pair
	cert *x509.Certificate
	key  crypto.Signer
	now  func() time.Time
}

// NewKey returns a new private key, and its PEM form.
func NewKey() (*ecdsa.PrivateKey, []byte, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, nil, err
	}
	encoded, err := keyutil.MarshalPrivateKeyToPEM(key)
	return key, encoded, err
}

// Generate returns the certificate and key of a new authority.
func Generate() (Pair, error) { return GenerateNamed("wherry-ca") }

// GenerateNamed is Generate for an authority other than the cluster's.
func GenerateNamed(name string) (Pair, error) {
	key, keyPEM, err := NewKey()
	if err != nil {
		return Pair{}, err
	}
	template := &x509.Certificate{
		Subject:               pkix.Name{CommonName: name},
		NotBefore:             time.Unix(0, 0),
		NotAfter:              time.Date(9999, 12, 31, 23, 59, 59, 0, time.UTC),
		KeyUsage:              x509.KeyUsageCertSign | x509.KeyUsageDigitalSignature,
		IsCA:                  true,
		BasicConstraintsValid: true,
	}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	return Pair{Cert: CertPEM(der), Key: keyPEM}, err
}

// Load returns the authority with a pair from Generate.
func Load(p Pair) (*Authority, error) {
	parsed, err := tls.X509KeyPair(p.Cert, p.Key)
	if err != nil {
		return nil, fmt.Errorf("reading the cluster's certificate authority: %w", err)
	}
	return &Authority{Pair: p, cert: parsed.Leaf, key: parsed.PrivateKey.(crypto.Signer), now: time.Now}, nil
}

// On returns the same authority, dating its certificates by c.
func (a Authority) On(c *clock.Clock) *Authority {
	a.now = c.Now
	return &a
}

// Certificate returns the authority's own certificate.
func (a *Authority) Certificate() *x509.Certificate { return a.cert }

// Sign returns, in PEM, a certificate for key with the subject, names and uses of template.
func (a *Authority) Sign(template x509.Certificate, key crypto.PublicKey) ([]byte, error) {
	template.KeyUsage |= x509.KeyUsageDigitalSignature
	if template.NotBefore.IsZero() || template.NotBefore.After(time.Now()) { // TLS goes by the machine's clock, and a test's may be ahead
		template.NotBefore = time.Unix(0, 0)
	}
	if template.NotAfter.IsZero() {
		template.NotAfter = a.now().Add(Lifetime)
	}
	der, err := x509.CreateCertificate(rand.Reader, &template, a.cert, key, a.key)
	return CertPEM(der), err
}

func (a *Authority) issue(template x509.Certificate) (Pair, error) {
	key, keyPEM, err := NewKey()
	if err != nil {
		return Pair{}, err
	}
	cert, err := a.Sign(template, key.Public())
	return Pair{Cert: cert, Key: keyPEM}, err
}

// Client issues the credential of a user.
func (a *Authority) Client(user string, groups ...string) (Pair, error) {
	return a.issue(x509.Certificate{
		Subject:     pkix.Name{CommonName: user, Organization: groups},
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth},
	})
}

// Presenting returns a tls.Config.GetClientCertificate, which issues a user's credential for each connection.
func (a *Authority) Presenting(user string, groups ...string) func(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
	return func(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
		pair, err := a.Client(user, groups...)
		if err != nil {
			return nil, err
		}
		cert, err := tls.X509KeyPair(pair.Cert, pair.Key)
		return &cert, err
	}
}

// Server issues a serving certificate for names and addresses.
func (a *Authority) Server(hosts []string) (Pair, error) {
	template := x509.Certificate{Subject: pkix.Name{CommonName: "wherry"}, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth}}
	for _, host := range hosts {
		if ip := net.ParseIP(host); ip != nil {
			template.IPAddresses = append(template.IPAddresses, ip)
		} else {
			template.DNSNames = append(template.DNSNames, host)
		}
	}
	return a.issue(template)
}

// Serving returns a tls.Config.GetCertificate for hosts. It issues a new
// certificate when the last is half spent, or lacks the address that was dialled.
func (a *Authority) Serving(hosts []string) func(*tls.ClientHelloInfo) (*tls.Certificate, error) {
	var mu sync.Mutex
	var current *tls.Certificate
	return func(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
		mu.Lock()
		defer mu.Unlock()
		local := hello.Conn.LocalAddr().(*net.TCPAddr).IP.String()
		if current != nil && current.Leaf.NotAfter.Sub(a.now()) > Lifetime/2 && current.Leaf.VerifyHostname(local) == nil {
			return current, nil
		}
		pair, err := a.Server(append([]string{local}, hosts...))
		if err != nil {
			return nil, err
		}
		cert, err := tls.X509KeyPair(pair.Cert, pair.Key)
		if err != nil {
			return nil, err
		}
		current = &cert
		return current, nil
	}
}

// CertPEM encodes a certificate.
func CertPEM(der []byte) []byte {
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})
}
