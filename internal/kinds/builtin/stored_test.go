package builtin

import (
	"cmp"
	"encoding/json"
	"math/rand/v2"
	"reflect"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	extensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/diff"
	"sigs.k8s.io/randfill"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/store"
)

// wantUntouched loads obj as a restart does, and checks that no reader writes to it. Unlike
// kinds.Equal, reflect.DeepEqual sees private fields, such as the text that a Quantity caches.
func wantUntouched(t *testing.T, catalog *kinds.Catalog, k *kinds.Kind, obj kinds.Object, readers map[string]func(stored kinds.Object)) {
	t.Helper()
	key := k.KeyOf(obj)
	value, err := catalog.Encode(key, obj)
	if err != nil {
		t.Fatal(err)
	}
	load := func() kinds.Object {
		stored, err := catalog.Decode(store.Record{Key: key, Value: value})
		if err != nil {
			t.Fatal(err)
		}
		return stored
	}
	for name, read := range readers {
		stored := load()
		read(stored)
		if !reflect.DeepEqual(stored, load()) {
			t.Errorf("%s writes to a stored %s", name, k.Name)
		}
	}
}

func newFiller(seed int64) *randfill.Filler {
	return randfill.NewWithSeed(seed).Funcs(
		func(q *resource.Quantity, c randfill.Continue) {
			*q = resource.MustParse([]string{"0", "64Mi", "1.5Gi", "2000m", "100E"}[c.Intn(5)])
		},
		func(r *runtime.RawExtension, _ randfill.Continue) { r.Raw = []byte("{}") },
		func(*extensionsv1.JSONSchemaProps, randfill.Continue) {}, // a random one has no end
		func(f *metav1.FieldsV1, c randfill.Continue) {
			f.SetRawString([]string{"{}", `{"f:spec":{}}`}[c.Intn(2)])
		})
}

func TestEncodingLeavesLoadedObjectsAsTheyAre(t *testing.T) {
	catalog, filler := kinds.NewCatalog(All()), newFiller(1).NilChance(0).NumElements(1, 1)
	for _, k := range All() {
		obj := k.Stored().New()
		filler.Fill(obj)
		wantUntouched(t, catalog, k, obj, map[string]func(kinds.Object){
			"protobuf":     func(stored kinds.Object) { _, _ = catalog.Encode(k.KeyOf(stored), stored) },
			"JSON":         func(stored kinds.Object) { _, _ = json.Marshal(stored) },
			"unstructured": func(stored kinds.Object) { _, _ = runtime.DefaultUnstructuredConverter.ToUnstructured(stored) },
			"comparing":    func(stored kinds.Object) { kinds.Equal(obj, stored) },
			"converting":   func(stored kinds.Object) { _, _ = k.FromStored(stored) },
		})
	}
}

func TestRulesLeaveLoadedObjectsAsTheyAre(t *testing.T) {
	catalog := kinds.NewCatalog(All())
	for _, s := range samples(t, catalog) {
		k, obj := s.kind, s.kind.New()
		if err := json.Unmarshal(s.text, obj); err != nil {
			t.Fatal(err)
		}
		k.Default(obj)
		k.PrepareCreate(obj)
		if k.View != nil || len(k.Validate(obj)) > 0 {
			continue
		}
		wantUntouched(t, catalog, k, obj, map[string]func(kinds.Object){
			"a table":  func(stored kinds.Object) { k.Row(stored, time.Now()) },
			"indexing": func(stored kinds.Object) { catalog.IndexValues(k.KeyOf(stored), stored) },
			"an update": func(stored kinds.Object) {
				updated := kinds.Shallow(stored)
				k.PrepareUpdate(updated, stored)
				k.Changed(updated, stored)
				k.ValidateUpdate(updated, stored)
			},
		})
	}
}

// Each object is the one before with a few parts filled anew, as a template's pods are.
func TestRecordsDecodeTogetherAsTheyDoAlone(t *testing.T) {
	catalog := kinds.NewCatalog(All())
	for i, k := range All() {
		random := rand.New(rand.NewPCG(uint64(i), 0))
		filler := newFiller(int64(i)).NilChance(0.2).NumElements(0, 3)
		obj := k.Stored().New()
		var records []store.Record
		for range 60 {
			for range 1 + random.IntN(4) {
				filler.Fill(somePart(reflect.ValueOf(obj).Elem(), random).Addr().Interface())
			}
			value, err := catalog.Encode(k.KeyOf(obj), obj)
			if err != nil {
				t.Fatal(err)
			}
			records = append(records, store.Record{Key: k.KeyOf(obj), Value: value})
		}
		wantSameAsAlone(t, catalog, records...)
	}
}

// somePart returns v, or more likely something inside it.
func somePart(v reflect.Value, random *rand.Rand) reflect.Value {
	part := v
	switch kind := v.Kind(); {
	case random.IntN(8) == 0:
	case kind == reflect.Struct && v.NumField() > 0:
		part = v.Field(random.IntN(v.NumField()))
	case kind == reflect.Slice && v.Len() > 0:
		part = v.Index(random.IntN(v.Len()))
	case kind == reflect.Pointer && !v.IsNil():
		part = v.Elem()
	}
	if part == v || !part.CanSet() || part.Kind() == reflect.Interface {
		return v
	}
	return somePart(part, random)
}

func wantSameAsAlone(t *testing.T, catalog *kinds.Catalog, records ...store.Record) {
	t.Helper()
	var alone []kinds.Object
	var failure error
	for _, r := range records {
		obj, err := catalog.Decode(r)
		alone, failure = append(alone, obj), cmp.Or(failure, err)
	}
	together, err := catalog.DecodeAll(records)
	if (err == nil) != (failure == nil) {
		t.Fatalf("together they give the error %v, and alone %v", err, failure)
	}
	for i, obj := range together {
		if !reflect.DeepEqual(obj, alone[i]) {
			t.Fatalf("record %d of %s differs:\n%s", i, records[i].Key.Resource, diff.Diff(alone[i], obj))
		}
	}
}

func FuzzDecodingTogether(f *testing.F) {
	encoded := func(seed int64) []byte {
		var pod corev1.Pod
		newFiller(seed).NilChance(0.8).NumElements(1, 2).Fill(&pod)
		value, _ := pod.Marshal()
		return value
	}
	f.Add(encoded(1), encoded(2))
	f.Add(encoded(1), append(encoded(1), encoded(2)...))
	f.Add(append(encoded(1), encoded(2)...), encoded(1))
	catalog, key := kinds.NewCatalog(All()), kinds.Pods.Key("default", "web")
	f.Fuzz(func(t *testing.T, first, second []byte) {
		wantSameAsAlone(t, catalog, store.Record{Key: key, Value: first}, store.Record{Key: key, Value: second})
	})
}
