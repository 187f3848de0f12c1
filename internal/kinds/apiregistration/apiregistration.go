// Package apiregistration declares APIServices.
package apiregistration

import (
	"cmp"
	"time"

	"k8s.io/apimachinery/pkg/util/validation"
	registrationv1 "k8s.io/kube-aggregator/pkg/apis/apiregistration/v1"

	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/kinds/check"
	"github.com/wherry-k8s/wherry/internal/kinds/fill"
	"github.com/wherry-k8s/wherry/internal/kinds/table"
)

// Kinds returns the group's kinds.
func Kinds() []*kinds.Kind {
	type service = *registrationv1.APIService
	return []*kinds.Kind{kinds.Declare(kinds.Declaration[service, *registrationv1.APIServiceList]{
		Info: kinds.Info{
			GroupVersion: registrationv1.SchemeGroupVersion, Name: "APIService", Plural: "apiservices",
			Categories: []string{"api-extensions"},
			ValidName:  check.PathSegmentName, RequireVersion: true, Columns: table.Columns("Service", "Available", "Age"),
		},
		Default: func(s service) {
			if s.Spec.Service != nil {
				fill.Nil(&s.Spec.Service.Port, 443)
			}
		},
		Validate: check.Object(validate),
		Status:   &kinds.Status[service]{KeepMetadata: true, Unowned: []string{"metadata"}},
		Row:      row,
	})}
}

func validate(f check.Field, service *registrationv1.APIService) {
	s := &service.Spec
	if name := s.Version + "." + s.Group; service.Name != name {
		f.At("metadata.name").Invalidf(service.Name, "must be `spec.version+\".\"+spec.group`: %q", name)
	}
	f = f.At("spec")
	if s.Group == "" && s.Version != "v1" {
		f.At("group").Required("only v1 may have an empty group and it better be legacy kube")
	}
	f.At("group").Optional(s.Group, check.DNSSubdomain)
	f.At("version").Is(s.Version, validation.IsDNS1035Label)
	check.InRange(f.At("groupPriorityMinimum"), s.GroupPriorityMinimum, 1, 20000)
	check.InRange(f.At("versionPriority"), s.VersionPriority, 1, 1000)
	if s.Service == nil {
		if len(s.CABundle) > 0 {
			f.At("caBundle").Invalid(len(s.CABundle), "local APIs may not have a caBundle")
		}
		if s.InsecureSkipTLSVerify {
			f.At("insecureSkipTLSVerify").Invalid(true, "local APIs may not have insecureSkipTLSVerify")
		}
		return
	}
	f.At("service.namespace").Present(s.Service.Namespace)
	f.At("service.name").Present(s.Service.Name)
	f.At("service.port").Port(*s.Service.Port)
	if s.InsecureSkipTLSVerify && len(s.CABundle) > 0 {
		f.At("insecureSkipTLSVerify").Invalid(true, "may not be true if caBundle is present")
	}
}

// Availability returns the Available condition, which is empty if there is none.
func Availability(s *registrationv1.APIService) registrationv1.APIServiceCondition {
	for _, c := range s.Status.Conditions {
		if c.Type == registrationv1.Available {
			return c
		}
	}
	return registrationv1.APIServiceCondition{}
}

// Available reports whether that condition is true.
func Available(s *registrationv1.APIService) bool {
	return Availability(s).Status == registrationv1.ConditionTrue
}

func row(s *registrationv1.APIService, now time.Time) []any {
	backend, c := "Local", Availability(s)
	if ref := s.Spec.Service; ref != nil {
		backend = ref.Namespace + "/" + ref.Name
	}
	available := string(cmp.Or(c.Status, registrationv1.ConditionUnknown))
	if c.Reason != "" && !Available(s) {
		available += " (" + c.Reason + ")"
	}
	return []any{s.Name, backend, available, table.Age(s, now)}
}
