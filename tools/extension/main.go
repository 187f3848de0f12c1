// Extension is an extension API server as people write them: on k8s.io/apiserver, with
// delegated authentication and authorization. It is the image of the tests of aggregated APIs.
//
// It serves a `Ship` whose captain is whoever asks, and the external metric `jobs`,
// whose value is in the file that is its argument.
package main

import (
	"bytes"
	"context"
	"fmt"
	"log"
	"net/http"
	"os"

	"k8s.io/apimachinery/pkg/apis/meta/internalversion"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/apimachinery/pkg/version"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/endpoints/openapi"
	"k8s.io/apiserver/pkg/endpoints/request"
	"k8s.io/apiserver/pkg/registry/rest"
	"k8s.io/apiserver/pkg/server"
	"k8s.io/apiserver/pkg/server/options"
	"k8s.io/apiserver/pkg/util/compatibility"
	"k8s.io/kube-openapi/pkg/common"
	"k8s.io/kube-openapi/pkg/validation/spec"
)

type Ship struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata"`
	Captain           string `json:"captain"`
}

type ShipList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata"`
	Items           []Ship `json:"items"`
}

func (s *Ship) DeepCopyObject() runtime.Object     { return new(*s) }
func (l *ShipList) DeepCopyObject() runtime.Object { return new(*l) }
func (Ship) OpenAPIModelName() string              { return "com.example.fleet.v1.Ship" }
func (ShipList) OpenAPIModelName() string          { return "com.example.fleet.v1.ShipList" }

// ships has one ship in every namespace, whose captain is the caller.
type ships struct{ rest.TableConvertor }

func (ships) New() runtime.Object     { return &Ship{} }
func (ships) NewList() runtime.Object { return &ShipList{} }
func (ships) Destroy()                {}
func (ships) NamespaceScoped() bool   { return true }
func (ships) GetSingularName() string { return "ship" }

func ship(ctx context.Context) *Ship {
	caller, _ := request.UserFrom(ctx)
	return &Ship{ObjectMeta: metav1.ObjectMeta{Namespace: request.NamespaceValue(ctx), Name: "albion"}, Captain: caller.GetName()}
}

func (ships) List(ctx context.Context, _ *internalversion.ListOptions) (runtime.Object, error) {
	return &ShipList{Items: []Ship{*ship(ctx)}}, nil
}

func (ships) Watch(ctx context.Context, _ *internalversion.ListOptions) (watch.Interface, error) {
	events := make(chan watch.Event, 1)
	events <- watch.Event{Type: watch.Modified, Object: ship(ctx)}
	return watch.NewProxyWatcher(events), nil
}

// definitions describes a Ship's own field, and leaves the library's types open.
func definitions(ref common.ReferenceCallback) map[string]common.OpenAPIDefinition {
	all := map[string]common.OpenAPIDefinition{}
	define := func(model interface{ OpenAPIModelName() string }, fields map[string]spec.Schema, uses ...string) {
		object := new(spec.Schema).Typed("object", "").WithProperties(fields)
		all[model.OpenAPIModelName()] = common.OpenAPIDefinition{Schema: *object, Dependencies: uses}
	}
	define(metav1.WatchEvent{}, nil)
	define(metav1.APIGroup{}, nil)
	define(metav1.APIGroupList{}, nil)
	define(metav1.APIResourceList{}, nil)
	define(version.Info{}, nil)
	define(Ship{}, map[string]spec.Schema{"captain": *spec.StringProperty().WithDescription("Whoever asks.")})
	item := &spec.Schema{SchemaProps: spec.SchemaProps{Ref: ref(Ship{}.OpenAPIModelName())}}
	define(ShipList{}, map[string]spec.Schema{"items": *spec.ArrayProperty(item)}, Ship{}.OpenAPIModelName())
	return all
}

func main() {
	fleet, scheme := schema.GroupVersion{Group: "fleet.example.com", Version: "v1"}, runtime.NewScheme()
	scheme.AddKnownTypes(fleet, &Ship{}, &ShipList{})
	scheme.AddKnownTypes(schema.GroupVersion{Group: fleet.Group, Version: runtime.APIVersionInternal}, &Ship{}, &ShipList{})
	metav1.AddToGroupVersion(scheme, fleet)
	metav1.AddToGroupVersion(scheme, metav1.Unversioned)
	codecs := serializer.NewCodecFactory(scheme)

	config := server.NewConfig(codecs)
	config.EffectiveVersion = compatibility.DefaultBuildEffectiveVersion()
	config.OpenAPIConfig = server.DefaultOpenAPIConfig(definitions, openapi.NewDefinitionNamer(scheme))
	config.OpenAPIV3Config = server.DefaultOpenAPIV3Config(definitions, openapi.NewDefinitionNamer(scheme))
	serving := options.NewSecureServingOptions().WithLoopback()
	serving.BindPort, serving.ServerCert.CertDirectory = 8443, ""
	must(serving.MaybeDefaultWithSelfSignedCerts("localhost", nil, nil))
	must(serving.ApplyTo(&config.SecureServing, &config.LoopbackClientConfig))
	must(options.NewDelegatingAuthenticationOptions().ApplyTo(&config.Authentication, config.SecureServing, nil))
	must(options.NewDelegatingAuthorizationOptions().ApplyTo(&config.Authorization))
	s, err := config.Complete(nil).New("extension", server.NewEmptyDelegate())
	must(err)

	group := server.NewDefaultAPIGroupInfo(fleet.Group, scheme, metav1.ParameterCodec, codecs)
	group.PrioritizedVersions = []schema.GroupVersion{fleet}
	group.VersionedResourcesStorageMap[fleet.Version] = map[string]rest.Storage{
		"ships": ships{rest.NewDefaultTableConvertor(fleet.WithResource("ships").GroupResource())},
	}
	must(s.InstallAPIGroup(&group))

	const external = "/apis/external.metrics.k8s.io/v1beta1"
	s.Handler.NonGoRestfulMux.HandleFunc(external, func(w http.ResponseWriter, _ *http.Request) {
		_, _ = fmt.Fprint(w, `{"resources": [{"name": "jobs", "namespaced": true, "kind": "ExternalMetricValueList", "verbs": ["get"]}]}`)
	})
	s.Handler.NonGoRestfulMux.HandleFunc(external+"/namespaces/default/jobs", func(w http.ResponseWriter, _ *http.Request) {
		value, err := os.ReadFile(os.Args[1])
		must(err)
		_, _ = fmt.Fprintf(w, `{"items": [{"metricName": "jobs", "value": %q}]}`, bytes.TrimSpace(value))
	})
	must(s.PrepareRun().RunWithContext(context.Background()))
}

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
