package controlplane

import (
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wherry-k8s/wherry/internal/auth/pki"
	"github.com/wherry-k8s/wherry/internal/auth/tokens"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/store"
)

// The cluster's keys are stored with its objects, so that a backup holds them and
// servers on one etcd share them.
const (
	keysName = "keys"

	caCert   = "ca.crt"
	caKey    = "ca.key"
	tokenKey = "token.key"
)

// Authority returns the certificate authority that a state holds, or nil if it has none yet.
func Authority(state store.Reader) (*pki.Authority, error) {
	keys := kinds.ClusterSecrets.Get(state, "", keysName)
	if keys == nil {
		return nil, nil
	}
	return pki.Load(pki.Pair{Cert: keys.Data[caCert], Key: keys.Data[caKey]})
}

func (p *Plane) loadKeys() error {
	state, err := p.Store.Update(func(tx *store.Tx) error {
		if kinds.ClusterSecrets.Get(tx, "", keysName) != nil {
			return nil
		}
		ca, err := pki.Generate()
		if err != nil {
			return err
		}
		_, signing, err := pki.NewKey()
		tx.Put(kinds.ClusterSecrets.Key("", keysName), &corev1.Secret{
			ObjectMeta: metav1.ObjectMeta{Name: keysName},
			Data:       map[string][]byte{caCert: ca.Cert, caKey: ca.Key, tokenKey: signing},
		})
		return err
	})
	if err != nil {
		return err
	}
	if p.Authority, err = Authority(state); err != nil {
		return err
	}
	p.Tokens, err = tokens.NewIssuer(kinds.ClusterSecrets.Get(state, "", keysName).Data[tokenKey], p.cfg.Clock)
	return err
}
