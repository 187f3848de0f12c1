package tokens

import (
	"strings"
	"testing"

	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"

	"github.com/wherry-k8s/wherry/internal/auth/pki"
	"github.com/wherry-k8s/wherry/internal/base/clock"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/objects/objectstest"
	"github.com/wherry-k8s/wherry/internal/store"
)

// issued returns an issuer, a state with the account robot, and a token of that account for an audience.
func issued(t testing.TB, audience string) (*Issuer, store.Reader, string) {
	_, key, err := pki.NewKey()
	if err != nil {
		t.Fatal(err)
	}
	issuer, err := NewIssuer(key, &clock.Clock{})
	if err != nil {
		t.Fatal(err)
	}
	account := &corev1.ServiceAccount{ObjectMeta: objectstest.Meta("robot")}
	state, err := objectstest.NewStore(t).Update(func(tx *store.Tx) error {
		tx.Put(kinds.ServiceAccounts.KeyOf(account), account)
		return nil
	})
	if err != nil {
		t.Fatal(err)
	}
	req := &authenticationv1.TokenRequest{Spec: authenticationv1.TokenRequestSpec{Audiences: []string{audience}}}
	if err := issuer.Issue(state, account.Namespace, account.Name, req); err != nil {
		t.Fatal(err)
	}
	return issuer, state, req.Status.Token
}

func TestALongTokenIsGoodAndNotCached(t *testing.T) {
	for audience, cached := range map[string]int{Audience: 1, strings.Repeat("a", maxCached): 0} {
		issuer, state, token := issued(t, audience)
		if _, _, err := issuer.Verify(state, token, []string{audience}); err != nil || issuer.verified.Len() != cached {
			t.Errorf("a token of %d bytes leaves %d in the cache, want %d: %v", len(token), issuer.verified.Len(), cached, err)
		}
	}
}

// FuzzVerify checks that a signature vouches for no header and claims but its own.
func FuzzVerify(f *testing.F) {
	issuer, state, token := issued(f, Audience)
	end := strings.LastIndexByte(token, '.')
	signed, signature := token[:end], token[end:]
	f.Add(uint16(0), uint16(0), "")
	f.Add(uint16(0), uint16(strings.IndexByte(token, '.')), "eyJhbGciOiJub25lIn0") // {"alg":"none"}
	f.Add(uint16(200), uint16(1), "\n")
	f.Fuzz(func(t *testing.T, at, length uint16, text string) {
		edited := signed[:min(int(at), end)] + text + signed[min(int(at)+int(length), end):]
		if _, _, err := issuer.Verify(state, edited+signature, nil); (err == nil) != (edited == signed) {
			t.Errorf("%q in place of %q: %v", edited, signed, err)
		}
	})
}
