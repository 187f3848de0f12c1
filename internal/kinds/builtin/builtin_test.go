package builtin

import (
	"encoding/json"
	"encoding/pem"
	"fmt"
	"math/rand"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	appsv1 "k8s.io/api/apps/v1"
	autoscalingv1 "k8s.io/api/autoscaling/v1"
	batchv1 "k8s.io/api/batch/v1"
	certificatesv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	extensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/api/validate/content"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/client-go/util/cert"
	"sigs.k8s.io/randfill"
	"sigs.k8s.io/yaml"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/kinds/check"
	"github.com/wherry-k8s/wherry/internal/store"
)

// decode returns a manifest's kind, and its object as the registry would validate it.
func decode(t testing.TB, manifest string) (*kinds.Kind, kinds.Object) {
	t.Helper()
	var named metav1.TypeMeta
	if err := yaml.Unmarshal([]byte(manifest), &named); err != nil {
		t.Fatal(err)
	}
	k := kinds.NewCatalog(All()).ByGVK(named.GroupVersionKind())
	obj := k.New()
	if err := yaml.UnmarshalStrict([]byte(manifest), obj); err != nil {
		t.Fatal(err)
	}
	k.Default(obj)
	k.PrepareCreate(obj)
	return k, obj
}

func clone(obj kinds.Object) kinds.Object { return obj.DeepCopyObject().(kinds.Object) }

// exercise takes any two objects through all that a declaration does with them.
func exercise(t *testing.T, k *kinds.Kind, obj, old kinds.Object) {
	k.Default(obj)
	again := clone(obj)
	k.Default(again)
	if !kinds.Equal(obj, again) {
		t.Errorf("%s: defaulting again changes it:\n%s", k.Name, cmp.Diff(obj, again))
	}
	k.Default(old)
	k.PrepareCreate(old)
	before := clone(old)
	if len(k.Validate(old)) == 0 && k.View == nil {
		k.Warnings(old)
		if row := k.Row(old, time.Now()); len(row) != len(k.Columns) {
			t.Errorf("%s: %d cells for %d columns", k.Name, len(row), len(k.Columns))
		}
	}
	whole := kinds.Subresource[kinds.Object]{Prepare: k.PrepareUpdate, Validate: k.ValidateUpdate}
	for _, sub := range append(slices.Clip(k.Subresources), whole) {
		updated := clone(obj)
		sub.Prepare(updated, old)
		k.Changed(updated, old)
		sub.Validate(updated, old)
		if !kinds.Equal(old, before) {
			t.Fatalf("%s/%s changed the stored object:\n%s", k.Name, sub.Name, cmp.Diff(before, old))
		}
	}
}

func TestRandomObjects(t *testing.T) {
	words := []string{"", "a", "a", "b", "web", "Not Valid", "None", "10.0.0.1", "::1",
		"cpu", "hugepages-0", "hugepages-2Mi", "/", "..", "50%", "In", "TCP",
		"Always", "Never", "ClientIP", "LoadBalancer", "ExternalName", "RollingUpdate",
		"Indexed", "Localhost", "Container", "1-3", "IPv6", "Limited", "Queue"}
	for _, k := range All() {
		for seed := range int64(40) {
			filler := randfill.New().RandSource(rand.NewSource(seed)).NilChance(0.15+float64(seed%4)/5).NumElements(0, 2).Funcs(
				func(q *resource.Quantity, c randfill.Continue) {
					*q = *resource.NewMilliQuantity(c.Int63n(3000)-500, resource.DecimalSI)
				},
				func(v *intstr.IntOrString, c randfill.Continue) {
					*v = intstr.Parse([]string{"0", "1", "-1", "50%", "http"}[c.Intn(5)])
				},
				func(r *runtime.RawExtension, _ randfill.Continue) { r.Raw = []byte("{}") },
				func(*extensionsv1.JSONSchemaProps, randfill.Continue) {}, // a random one has no end
				func(*metav1.FieldsV1, randfill.Continue) {})
			random := rand.New(rand.NewSource(seed))
			obj, old := k.New(), k.New()
			for _, o := range []kinds.Object{obj, old} {
				filler.Fill(o)
				reword(reflect.ValueOf(o), func() string { return words[random.Intn(len(words))] })
			}
			exercise(t, k, obj, old)
		}
	}
}

// reword replaces random strings, which no rule looks past, with some that mean something.
func reword(v reflect.Value, word func() string) {
	switch v.Kind() {
	case reflect.String:
		if v.CanSet() {
			v.SetString(word())
		}
	case reflect.Pointer:
		reword(v.Elem(), word)
	case reflect.Struct:
		for i := range v.NumField() {
			reword(v.Field(i), word)
		}
	case reflect.Slice:
		for i := range v.Len() {
			reword(v.Index(i), word)
		}
	}
}

func FuzzDeclarations(f *testing.F) {
	all := All()
	for i := range all {
		f.Add(uint8(i), `{"metadata":{"name":"a"}}`,
			`{"spec":{"containers":[{"name":"a","image":"a"}],"ports":[{"port":1}],"schedule":"TZ=","template":{}}}`)
	}
	f.Fuzz(func(t *testing.T, i uint8, a, b string) {
		k := all[int(i)%len(all)]
		obj, old := k.New(), k.New()
		if json.Unmarshal([]byte(a), obj) == nil && json.Unmarshal([]byte(b), old) == nil {
			exercise(t, k, clone(obj), clone(old))
			exercise(t, k, old, obj)
		}
	})
}

// FuzzNameRules holds the quick scans to the libraries' regular expressions.
func FuzzNameRules(f *testing.F) {
	inputs := []string{
		"", "a", "A", "-a", "a-", "a--b", "80", "a.b", "a..b", "a_b", "a/b", "/b", "a/", "a/b/c", "A/b", "..a",
		strings.Repeat("a", 64), strings.Repeat("a.", 127) + "a",
	}
	for _, s := range inputs {
		f.Add(s)
	}
	f.Fuzz(func(t *testing.T, s string) {
		for i, pair := range [][2]check.Rule{
			{check.DNSLabel, validation.IsDNS1123Label}, {check.DNSSubdomain, validation.IsDNS1123Subdomain},
			{check.QualifiedName, content.IsLabelKey},
			{check.LabelValue, content.IsLabelValue}, {check.ConfigKey, validation.IsConfigMapKey},
			{check.PortName, validation.IsValidPortName},
		} {
			if got, want := pair[0](s), pair[1](s); !slices.Equal(got, want) {
				t.Errorf("rule %d on %q: got %q, want %q", i, s, got, want)
			}
		}
	})
}

func TestErrorsHoldNoSecret(t *testing.T) {
	for _, kind := range []string{"Opaque", "kubernetes.io/dockerconfigjson", "kubernetes.io/dockercfg", "kubernetes.io/tls"} {
		k, old := decode(t, `{apiVersion: v1, kind: Secret, immutable: true, stringData: {a: Ωld}}`)
		_, obj := decode(t, `{apiVersion: v1, kind: Secret, type: `+kind+`,
			stringData: {"bad key": Ωne, .dockercfg: Ωne, .dockerconfigjson: "{Ωne"}}`)
		errs := k.ValidateUpdate(obj, old)
		if len(errs) < 2 {
			t.Fatalf("%s: got %v, want the key and the change refused", kind, errs)
		}
		for _, err := range errs {
			if _, raw := err.BadValue.([]byte); raw || strings.ContainsAny(err.Error(), "ΩÎ") { // Î is Ω's first byte
				t.Errorf("%s: %v", kind, err)
			}
		}
	}
}

const webPod = `
apiVersion: v1
kind: Pod
metadata: {name: web, labels: {app: web}}
spec:
  volumes: [{name: settings, configMap: {name: settings}}]
  containers:
  - name: web
    image: example.com/web:1
    ports: [{name: http, containerPort: 80}]
    env: [{name: MODE, value: fast}, {name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}]
    resources: {requests: {cpu: 100m}, limits: {memory: 64Mi}}
    readinessProbe: {httpGet: {port: http}}
    volumeMounts: [{name: settings, mountPath: /etc/web}]
`

func TestWarnings(t *testing.T) {
	for manifest, want := range map[string][]string{
		webPod: nil,
		`{apiVersion: storage.k8s.io/v1, kind: CSIDriver}`: {"CSIDriver is stored, but Wherry does not act on it"},
		`{apiVersion: apps/v1, kind: Deployment, metadata: {name: a},
			spec: {template: {spec: {volumes: [{name: a}, {name: b, nfs: {}}]}}}}`: {
			"spec.template.spec.volumes[1] is stored, but Wherry's nodes cannot mount this type of volume"},
		`{apiVersion: v1, kind: Pod, spec: {containers: [{env: [{name: A}, {name: A}]}]}}`: {
			`spec.containers[0].env[1]: hides previous definition of "A", which may be dropped when using apply`},
	} {
		if k, obj := decode(t, manifest); !slices.Equal(k.Warnings(obj), want) {
			t.Errorf("%s\ngot %q, want %q", manifest, k.Warnings(obj), want)
		}
	}
}

func TestGatedFieldsAreDropped(t *testing.T) {
	_, gated := decode(t, `{apiVersion: v1, kind: Pod, spec: {schedulingGroup: {podGroupName: a},
		volumes: [{emptyDir: {mode: 448}}, {secret: {defaultUser: 1}}],
		containers: [{lifecycle: {stopSignal: SIGINT}, volumeMounts: [{bindMountOptions: [noexec]}]}]}}`)
	_, plain := decode(t, `{apiVersion: v1, kind: Pod, spec: {volumes: [{emptyDir: {}}, {secret: {}}],
		containers: [{volumeMounts: [{}]}]}}`)
	if diff := cmp.Diff(plain, gated); diff != "" {
		t.Error(diff)
	}
}

func TestAnIndexCannotBothCompleteAndFail(t *testing.T) {
	k, old := decode(t, `{apiVersion: batch/v1, kind: Job, spec: {completionMode: Indexed, completions: 9, backoffLimitPerIndex: 1}}`)
	for failed, want := range map[string]int{"": 0, "1,6-8": 0, "1,5-6": 1, "0": 1} {
		job := clone(old).(*batchv1.Job)
		job.Status = batchv1.JobStatus{CompletedIndexes: "0,3-5", FailedIndexes: &failed}
		if errs := k.Subresource("status").Validate(job, old); len(errs) != want {
			t.Errorf("with %q failed: got %v", failed, errs)
		}
	}
}

func TestTrustBundlesHoldDistinctAuthorities(t *testing.T) {
	chain, _, err := cert.GenerateSelfSignedCertKey("example.test", nil, nil)
	if err != nil {
		t.Fatal(err)
	}
	_, rest := pem.Decode(chain) // the server's own certificate is first
	authority := string(rest)
	k, _ := decode(t, `{apiVersion: certificates.k8s.io/v1, kind: ClusterTrustBundle}`)
	for bundle, want := range map[string]string{
		authority: "[]", string(chain): "CA bit", authority + authority: "duplicate",
		strings.Replace(authority, "\n", "\nA: b\n\n", 1): "headers",
	} {
		errs := k.Validate(&certificatesv1.ClusterTrustBundle{
			ObjectMeta: metav1.ObjectMeta{Name: "a"},
			Spec:       certificatesv1.ClusterTrustBundleSpec{TrustBundle: bundle},
		})
		if !strings.Contains(fmt.Sprint([]*field.Error(errs)), want) {
			t.Errorf("got %v, want %s", errs, want)
		}
	}
}

func TestAutoscalerSurvivesVersion1(t *testing.T) {
	const manifest = `{apiVersion: autoscaling/v2, kind: HorizontalPodAutoscaler, spec: {maxReplicas: 3, behavior: {}, metrics: [
		{type: Resource, resource: {name: cpu, target: {type: Utilization, averageUtilization: 70}}},
		{type: Pods, pods: {metric: {name: requests}, target: {type: AverageValue, averageValue: 1k}}}]}}`
	_, stored := decode(t, manifest)
	_, want := decode(t, strings.Replace(manifest, "70", "50", 1))
	view, _ := decode(t, `{apiVersion: autoscaling/v1, kind: HorizontalPodAutoscaler}`)
	served, err := view.FromStored(stored)
	if err != nil {
		t.Fatal(err)
	}
	served.(*autoscalingv1.HorizontalPodAutoscaler).Spec.TargetCPUUtilizationPercentage = new(int32(50))
	if got, err := view.ToStored(served); err != nil || !kinds.Equal(got, want) {
		t.Errorf("%v\n%s", err, cmp.Diff(want, got))
	}
}

func TestClaimTemplatesKeepTheirKindInStorage(t *testing.T) {
	k, set := decode(t, `{apiVersion: apps/v1, kind: StatefulSet, spec: {volumeClaimTemplates: [{}]}}`)
	catalog := kinds.NewCatalog(All())
	value, err := catalog.Encode(k.KeyOf(set), set)
	if err != nil {
		t.Fatal(err)
	}
	loaded, err := catalog.Decode(store.Record{Key: k.KeyOf(set), Value: value})
	if err != nil {
		t.Fatal(err)
	}
	if got := loaded.(*appsv1.StatefulSet).Spec.VolumeClaimTemplates[0].Kind; got != "PersistentVolumeClaim" {
		t.Errorf("got kind %q", got)
	}
}

func TestPodStatusColumn(t *testing.T) {
	for status, want := range map[string]string{
		`{phase: Pending}`:                 "Pending",
		`{phase: Failed, reason: Evicted}`: "Evicted",
		`{initContainerStatuses: [{state: {terminated: {exitCode: 2}}}]}`:                                        "Init:ExitCode:2",
		`{containerStatuses: [{state: {terminated: {signal: 9, exitCode: 137}}}]}`:                               "Signal:9",
		`{containerStatuses: [{state: {terminated: {reason: Completed}}}, {ready: true, state: {running: {}}}]}`: "NotReady",
	} {
		k, pod := decode(t, webPod)
		pod.(*corev1.Pod).Status = corev1.PodStatus{}
		if err := yaml.Unmarshal([]byte(status), &pod.(*corev1.Pod).Status); err != nil {
			t.Fatal(err)
		}
		if got := k.Row(pod, time.Now())[2]; got != want {
			t.Errorf("%s: got %s, want %s", status, got, want)
		}
	}
}

func BenchmarkValidPod(b *testing.B) {
	k, pod := decode(b, webPod)
	b.ReportAllocs()
	for b.Loop() {
		k.Default(pod)
		if len(k.Validate(pod)) > 0 {
			b.Fatal(k.Validate(pod))
		}
	}
}

func BenchmarkAll(b *testing.B) {
	for b.Loop() {
		All()
	}
}
