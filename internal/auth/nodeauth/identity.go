// Package nodeauth confines a node to its own business: it reads what its pods
// and its network use, and writes its own Node, Lease and pods.
//
// A node that has joined is tied to its Node by a key. The certificate names the
// key's fingerprint as a group, and the Node holds it in an annotation, so the
// certificate is good for exactly as long as that Node exists.
package nodeauth

import (
	"crypto/sha256"
	"crypto/x509/pkix"
	"encoding/hex"
	"fmt"
	"slices"
	"strings"

	"k8s.io/apiserver/pkg/authentication/user"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/names"
	"github.com/wherry-k8s/wherry/internal/store"
)

const (
	userPrefix     = "system:node:"
	keyGroupPrefix = "wherry:node-key:"
)

// Identity is a node, as a caller.
type Identity struct {
	Name string
	// Key is a Fingerprint, or empty for a credential that joining did not issue.
	Key string
}

// Fingerprint identifies a public key, given in PKIX form.
func Fingerprint(publicKey []byte) string {
	sum := sha256.Sum256(publicKey)
	return hex.EncodeToString(sum[:16])
}

// IsKeyGroup reports whether a group makes its member a joined node. Only joining may issue one.
func IsKeyGroup(group string) bool { return strings.HasPrefix(group, keyGroupPrefix) }

// Identify returns the node that u is, if it is one.
func Identify(u user.Info) (id Identity, isNode bool) {
	id.Name, isNode = strings.CutPrefix(u.GetName(), userPrefix)
	if !isNode || id.Name == "" || !slices.Contains(u.GetGroups(), user.NodesGroup) {
		return Identity{}, false
	}
	for _, group := range u.GetGroups() {
		if key, ok := strings.CutPrefix(group, keyGroupPrefix); ok {
			id.Key = key
		}
	}
	return id, true
}

// User returns the user of a node in the server's process, which has no certificate.
func (id Identity) User() user.Info {
	return &user.DefaultInfo{Name: userPrefix + id.Name, Groups: []string{user.NodesGroup, user.AllAuthenticated}}
}

// Subject returns the subject of the node's certificate.
func (id Identity) Subject() pkix.Name {
	return pkix.Name{CommonName: userPrefix + id.Name, Organization: []string{user.NodesGroup, keyGroupPrefix + id.Key}}
}

// Revoked returns why the identity no longer stands, or nil.
func (id Identity) Revoked(state store.Reader) error {
	switch n := kinds.Nodes.Get(state, "", id.Name); {
	case id.Key == "":
	case n == nil:
		return fmt.Errorf("node %q was deleted, which revoked its certificate", id.Name)
	case n.Annotations[names.NodeKey] != id.Key:
		return fmt.Errorf("node %q no longer belongs to this certificate's key", id.Name)
	}
	return nil
}
