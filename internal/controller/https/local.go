package https

import (
	"context"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"net"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/wherry-k8s/wherry/internal/auth/pki"
	"github.com/wherry-k8s/wherry/internal/store"
)

const (
	localIssuer = "local"
	localLife   = 90 * 24 * time.Hour
	// authorityCert is where a Secret from the local authority has that authority's certificate.
	authorityCert = "ca.crt"
)

// localDomains are reserved, so no public authority signs their names.
var localDomains = []string{"localhost", "internal", "test", "home.arpa"}

func isLocal(host string) bool {
	return slices.ContainsFunc(localDomains, func(domain string) bool { return host == domain || strings.HasSuffix(host, "."+domain) })
}

// newLocalAuthority makes one that people can add to their browsers. Whoever
// steals its key can still vouch for no public name and no address, and sign no code or mail.
func newLocalAuthority() (pki.Pair, error) {
	key, keyPEM, err := pki.NewKey()
	if err != nil {
		return pki.Pair{}, err
	}
	template := &x509.Certificate{
		// Some trust stores keep only one authority of each name.
		Subject:   pkix.Name{CommonName: "Wherry local authority " + rand.Text()[:8]},
		NotBefore: time.Unix(0, 0), NotAfter: time.Date(9999, 12, 31, 23, 59, 59, 0, time.UTC),
		KeyUsage: x509.KeyUsageCertSign, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
		IsCA: true, BasicConstraintsValid: true, MaxPathLenZero: true,

		PermittedDNSDomainsCritical: true,
		PermittedDNSDomains:         localDomains,
		ExcludedIPRanges: []*net.IPNet{
			{IP: net.IPv4zero.To4(), Mask: net.CIDRMask(0, 32)}, {IP: net.IPv6zero, Mask: net.CIDRMask(0, 128)},
		},
	}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	return pki.Pair{Cert: pki.CertPEM(der), Key: keyPEM}, err
}

// A signature is the work of having the local authority issue a certificate. It ends in an outcome or an error.
type signature struct {
	request
	store *store.Store
	now   time.Time
}

func (s signature) Do(ctx context.Context) any {
	pair, err := clusterSecret(ctx, s.store, "local-authority", newLocalAuthority)
	if err != nil {
		return err
	}
	authority, err := tls.X509KeyPair(pair.Cert, pair.Key)
	if err != nil {
		return err
	}
	key, keyPEM, err := pki.NewKey()
	if err != nil {
		return err
	}
	start := s.now.Add(-time.Hour) // for clients whose clocks are slow
	der, err := x509.CreateCertificate(rand.Reader, &x509.Certificate{
		Subject: pkix.Name{Organization: []string{"Wherry"}}, DNSNames: s.hosts, NotBefore: start, NotAfter: start.Add(localLife),
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	}, authority.Leaf, key.Public(), authority.PrivateKey)
	if err != nil {
		return err
	}
	return outcome{
		hosts: s.hosts,
		data:  map[string][]byte{corev1.TLSCertKey: pki.CertPEM(der), corev1.TLSPrivateKeyKey: keyPEM, authorityCert: pair.Cert},
	}
}
