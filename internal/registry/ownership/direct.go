package ownership

import (
	"bytes"
	"cmp"
	"reflect"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wherry-k8s/wherry/internal/kinds"
)

// maxUpdaters is how many updating managers an object lists before the library folds the oldest together.
const maxUpdaters = 10

// direct is Update for the usual write to a built-in kind. It walks the Go values,
// where the library first turns both into generic trees, and gives the same result.
// It reports false, having changed nothing, for a write that is not usual.
func (t *Tracker) direct(k *kinds.Kind, subresource string, live, obj kinds.Object, manager string, now metav1.Time) bool {
	before := live.GetManagedFields()
	if given := obj.GetManagedFields(); given != nil && subresource == "" && !slices.EqualFunc(given, before, sameEntry) {
		return false // the client is rewriting ownership itself
	}
	if len(before) == 0 && live.GetUID() != "" {
		obj.SetManagedFields(nil) // it was cleared, and stays so until an apply
		return true
	}
	for i, entry := range before {
		if slices.ContainsFunc(before[:i], func(e metav1.ManagedFieldsEntry) bool { return sameManager(e, entry) }) {
			return false // a write to the scale can leave a manager listed twice
		}
	}
	changes, ok := changesOf(k, subresource, live, obj)
	if !ok {
		return false
	}

	own := metav1.ManagedFieldsEntry{
		Manager: manager, Operation: metav1.ManagedFieldsOperationUpdate, Subresource: subresource,
		APIVersion: k.GroupVersion.String(), FieldsType: "FieldsV1",
	}
	entries := append(make([]metav1.ManagedFieldsEntry, 0, len(before)+1), before...)
	if !slices.ContainsFunc(before, func(e metav1.ManagedFieldsEntry) bool { return sameManager(e, own) }) {
		entries = append(entries, own)
	}
	for i := range entries {
		if entries[i].APIVersion != own.APIVersion || !t.follow(&entries[i], &changes, sameManager(entries[i], own), now) {
			return false
		}
	}
	entries = slices.DeleteFunc(entries, func(e metav1.ManagedFieldsEntry) bool { return e.FieldsV1 == nil })
	if len(entries) > maxUpdaters {
		return false
	}
	slices.SortFunc(entries, func(a, b metav1.ManagedFieldsEntry) int {
		return cmp.Or(cmp.Compare(a.Operation, b.Operation), cmp.Compare(seconds(a.Time), seconds(b.Time)),
			cmp.Compare(a.Manager, b.Manager), cmp.Compare(a.Subresource, b.Subresource))
	})
	if len(entries) == 0 {
		entries = nil
	}
	obj.SetManagedFields(entries)
	return true
}

func changesOf(k *kinds.Kind, subresource string, live, obj kinds.Object) (changes change, ok bool) {
	if k.Custom() {
		return changes, false
	}
	root, err := layoutOf(k, obj)
	if err != nil {
		return changes, false
	}
	var c comparison
	unowned := unownedBy(k, subresource)
	a, b := reflect.ValueOf(live).Elem(), reflect.ValueOf(obj).Elem()
	for i := range root.fields {
		if m := &root.fields[i]; !slices.Contains(unowned, m.name) {
			if child := c.compare(m.layout, m.key, m.of(a), m.of(b)); child.any() {
				changes.children = append(changes.children, child)
			}
		}
	}
	for _, path := range unowned {
		changes.drop(path)
	}
	return changes, !c.unusual
}

// drop forgets what happened at and below a dotted path.
func (c *change) drop(path string) {
	name, rest, nested := strings.Cut(path, ".")
	switch i := slices.IndexFunc(c.children, func(child change) bool { return strings.TrimPrefix(child.key, "f:") == name }); {
	case i < 0:
	case nested:
		c.children[i].drop(rest)
	default:
		c.children = slices.Delete(c.children, i, i+1)
	}
}

// follow updates one manager's entry. It leaves FieldsV1 nil if nothing is left to own.
func (t *Tracker) follow(entry *metav1.ManagedFieldsEntry, changes *change, writer bool, now metav1.Time) (ok bool) {
	var set fieldSet
	if entry.FieldsV1 != nil {
		raw := entry.FieldsV1.GetRawBytes()
		if !writer && !slices.ContainsFunc(changes.children, func(c change) bool { return bytes.Contains(raw, []byte(c.key)) }) {
			return true
		}
		set, ok = t.recent.parse(raw)
		if !ok {
			return false
		}
	}
	differs, gained := set.follow(changes, writer)
	if gained {
		entry.Time = &now
	}
	if set.empty() {
		entry.FieldsV1 = nil
	} else if differs {
		entry.FieldsV1 = t.recent.share(set.appendTo(make([]byte, 0, 1024)))
	}
	return true
}

func seconds(t *metav1.Time) int64 {
	if t == nil {
		return 0
	}
	return t.Unix()
}

func sameManager(a, b metav1.ManagedFieldsEntry) bool {
	return a.Manager == b.Manager && a.Operation == b.Operation && a.Subresource == b.Subresource && a.APIVersion == b.APIVersion
}

func sameEntry(a, b metav1.ManagedFieldsEntry) bool {
	return sameManager(a, b) && a.FieldsType == b.FieldsType && seconds(a.Time) == seconds(b.Time) && sameFields(a.FieldsV1, b.FieldsV1)
}

// Same reports whether two lists give the same managers the same fields, whenever they took them.
// It looks both ways, since a list may name one manager twice.
func Same(a, b []metav1.ManagedFieldsEntry) bool {
	return len(a) == len(b) && within(a, b) && within(b, a)
}

func within(entries, others []metav1.ManagedFieldsEntry) bool {
	return !slices.ContainsFunc(entries, func(x metav1.ManagedFieldsEntry) bool {
		return !slices.ContainsFunc(others, func(y metav1.ManagedFieldsEntry) bool {
			return sameManager(x, y) && sameFields(x.FieldsV1, y.FieldsV1)
		})
	})
}

// sameFields ignores the order of keys, which clients and the library each choose for themselves.
func sameFields(a, b *metav1.FieldsV1) bool {
	if a == nil || b == nil {
		return a == b
	}
	x, y := a.GetRawBytes(), b.GetRawBytes()
	if len(x) != len(y) || bytes.Equal(x, y) {
		return len(x) == len(y)
	}
	first, ok := parseFieldSet(x)
	second, alsoOK := parseFieldSet(y)
	return ok && alsoOK && first.equal(second)
}
