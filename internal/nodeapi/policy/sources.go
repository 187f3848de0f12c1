package policy

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/objects"
	"github.com/wherry-k8s/wherry/internal/store"
)

// A Share may not fit one transaction, and must still change all at once. So its JSON is cut into
// pieces that are named for their content, and an index lists them. The index sorts after any digest,
// so a feed sends it after the new pieces, and before it removes the old.
const (
	indexName = "index"
	dataKey   = "data"
	pieceSize = 256 << 10
)

// Records returns the objects that carry a Share to a joined node's mirror.
func (s *Share) Records() map[store.Key]*corev1.ConfigMap {
	if s == nil {
		return nil
	}
	records := map[store.Key]*corev1.ConfigMap{}
	add := func(name string, data []byte) {
		records[kinds.PolicyShares.Key("", name)] = &corev1.ConfigMap{
			ObjectMeta: metav1.ObjectMeta{Name: name}, BinaryData: map[string][]byte{dataKey: data},
		}
	}
	whole, _ := json.Marshal(s) // nothing in it can fail
	var index []string
	for piece := range slices.Chunk(whole, pieceSize) {
		name := digest(piece)
		index = append(index, name)
		add(name, piece)
	}
	add(indexName, []byte(strings.Join(index, " ")))
	return records
}

// Read returns a node's Share: from the records in its mirror, or else from the objects in its server's store.
func Read(state store.Reader, node string) (*Share, error) {
	index := kinds.PolicyShares.Get(state, "", indexName)
	if index == nil {
		return Compile(state, node), nil
	}
	var whole []byte
	for name := range strings.FieldsSeq(string(index.BinaryData[dataKey])) {
		piece := kinds.PolicyShares.Get(state, "", name)
		if piece == nil {
			return nil, fmt.Errorf("piece %s of the node's share is missing", name)
		}
		whole = append(whole, piece.BinaryData[dataKey]...)
	}
	share := &Share{}
	if err := json.Unmarshal(whole, share); err != nil {
		return nil, fmt.Errorf("read the node's share: %w", err)
	}
	return share, nil
}

// Sources returns the resources whose changes may now alter what Read returns. With no policy, pods are not among them.
func Sources(state store.Reader) []string {
	sources := []string{kinds.NetworkPolicies.Resource(), kinds.PolicyShares.Resource()}
	if exists(state) {
		sources = append(sources, kinds.Pods.Resource(), kinds.Namespaces.Resource(), kinds.Nodes.Resource())
	}
	return sources
}

// Matters reports whether a change may alter a Share. Most changes to a pod's status do not.
func Matters(c *store.Change) bool {
	if c.Key.Resource == kinds.NetworkPolicies.Resource() || c.Key.Resource == kinds.PolicyShares.Resource() {
		return true
	}
	var same bool
	switch obj := c.Object().(type) {
	case *corev1.Pod:
		old, _ := c.Old.(*corev1.Pod)
		same = old != nil && old.UID == obj.UID && old.Spec.NodeName == obj.Spec.NodeName && maps.Equal(old.Labels, obj.Labels) &&
			old.Status.PodIP == obj.Status.PodIP && objects.PodFinished(old) == objects.PodFinished(obj)
	case *corev1.Namespace:
		same = c.Old != nil && maps.Equal(c.Old.GetLabels(), obj.Labels)
	case *corev1.Node:
		old, _ := c.Old.(*corev1.Node)
		same = old != nil && old.Spec.PodCIDR == obj.Spec.PodCIDR
	default:
		return false
	}
	return !same || c.New == nil
}
