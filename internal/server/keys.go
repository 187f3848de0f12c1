package server

import (
	"errors"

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
	// The authority of the front proxy is apart, since data from an earlier release lacks it.
	frontProxyName = "front-proxy"

	caCert   = "ca.crt"
	caKey    = "ca.key"
	tokenKey = "token.key"
)

// KeysKey returns where the cluster's keys are stored.
func KeysKey() store.Key { return kinds.ClusterSecrets.Key("", keysName) }

// AuthorityIn returns the certificate authority in the stored value of KeysKey.
func AuthorityIn(value []byte) (*pki.Authority, error) {
	var keys corev1.Secret
	if err := keys.Unmarshal(value); err != nil {
		return nil, err
	}
	return authorityOf(&keys)
}

func authorityOf(keys *corev1.Secret) (*pki.Authority, error) {
	return pki.Load(pki.Pair{Cert: keys.Data[caCert], Key: keys.Data[caKey]})
}

func (p *Plane) loadKeys() error {
	keys, err := p.storedKeys(keysName, func() (map[string][]byte, error) {
		ca, caErr := pki.Generate()
		_, signing, err := pki.NewKey()
		return map[string][]byte{caCert: ca.Cert, caKey: ca.Key, tokenKey: signing}, errors.Join(caErr, err)
	})
	if err != nil {
		return err
	}
	if p.Authority, err = authorityOf(keys); err != nil {
		return err
	}
	if p.Tokens, err = tokens.NewIssuer(keys.Data[tokenKey], p.cfg.Clock); err != nil {
		return err
	}
	// Extension servers look for it as they start, which may be before there is any APIService.
	keys, err = p.storedKeys(frontProxyName, func() (map[string][]byte, error) {
		ca, err := pki.GenerateNamed("wherry-front-proxy-ca")
		return map[string][]byte{caCert: ca.Cert, caKey: ca.Key}, err
	})
	if err == nil {
		p.frontProxy, err = authorityOf(keys)
	}
	return err
}

// storedKeys returns one of the cluster's own Secrets, which generate fills if it is missing.
func (p *Plane) storedKeys(name string, generate func() (map[string][]byte, error)) (*corev1.Secret, error) {
	state, err := p.Store.Update(func(tx *store.Tx) error {
		if kinds.ClusterSecrets.Get(tx, "", name) != nil {
			return nil
		}
		data, err := generate()
		tx.Put(kinds.ClusterSecrets.Key("", name), &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Name: name}, Data: data})
		return err
	})
	if err != nil {
		return nil, err
	}
	return kinds.ClusterSecrets.Get(state, "", name), nil
}
