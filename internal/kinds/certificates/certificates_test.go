package certificates

import (
	"bytes"
	"crypto/x509/pkix"
	"encoding/pem"
	"testing"

	"k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/keyutil"
)

// FuzzParseRequest checks that no edit of a request changes what it asks for, and still passes for signed.
func FuzzParseRequest(f *testing.F) {
	keyPEM, _ := keyutil.MakeEllipticPrivateKeyPEM() // MakeCSR fails without a key
	key, _ := keyutil.ParsePrivateKeyPEM(keyPEM)
	text, err := cert.MakeCSR(key, &pkix.Name{CommonName: "u", Organization: []string{"g"}}, []string{"a.test"}, nil)
	if err != nil {
		f.Fatal(err)
	}
	original, err := ParseRequest(text)
	if err != nil {
		f.Fatal(err)
	}
	f.Add(uint8(0), []byte{})
	f.Add(uint8(bytes.IndexByte(original.Raw, 'u')), []byte("v"))
	f.Fuzz(func(t *testing.T, at uint8, edit []byte) {
		der := bytes.Clone(original.Raw)
		copy(der[int(at)%len(der):], edit)
		r, err := ParseRequest(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE REQUEST", Bytes: der}))
		if err == nil && !bytes.Equal(r.RawTBSCertificateRequest, original.RawTBSCertificateRequest) {
			t.Errorf("a request for %v %v passes", r.Subject, r.DNSNames)
		}
	})
}
