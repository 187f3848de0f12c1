package envtest

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/wherry-k8s/wherry/internal/admission/owners"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/kinds/builtin"
	"github.com/wherry-k8s/wherry/internal/server"
)

// ignoredFlags returns a notice for each flag that is left, unless no test could tell what it does.
func ignoredFlags(f flags) (notices []string) {
	// envtest passes the first three for needs that Wherry meets in its own way.
	harmless := []string{
		"allow-privileged", "etcd-", "service-account-",
		"advertise-address", "log", "max-mutating-requests-inflight", "max-requests-inflight", "profiling", "shutdown-", "vmodule",
		"watch-cache",
	}
	if modes := slices.DeleteFunc(f.takeList("authorization-mode"), func(m string) bool { return m == "Node" }); len(modes) > 0 &&
		!slices.Equal(modes, []string{"RBAC"}) {
		notices = append(notices, "--authorization-mode is ignored: Wherry always uses RBAC")
	}
	for _, name := range slices.Sorted(maps.Keys(f)) {
		if name != "v" && !slices.ContainsFunc(harmless, func(prefix string) bool { return strings.HasPrefix(name, prefix) }) {
			notices = append(notices, fmt.Sprintf("--%s is ignored", name))
		}
	}
	return notices
}

// configureAdmission returns a notice for each plugin that is not as the flags ask.
func configureAdmission(cfg *server.Config, f flags) (notices []string) {
	optional := strings.Fields(`NamespaceLifecycle ServiceAccount LimitRanger PodSecurity ResourceQuota CertificateSubjectRestriction
		NodeRestriction MutatingAdmissionPolicy MutatingAdmissionWebhook ValidatingAdmissionPolicy ValidatingAdmissionWebhook`)
	alwaysOn := strings.Fields(`CertificateApproval CertificateSigning DefaultIngressClass DefaultStorageClass DefaultTolerationSeconds
		PersistentVolumeClaimResize Priority RuntimeClass StorageObjectInUseProtection TaintNodesByCondition`)
	cfg.Without, cfg.With = f.takeList("disable-admission-plugins"), f.takeList("enable-admission-plugins")
	for _, name := range cfg.Without {
		if slices.Contains(alwaysOn, name) {
			notices = append(notices, "the admission plugin "+name+" cannot be turned off")
		}
	}
	for _, name := range cfg.With {
		if name != owners.Name && !slices.Contains(optional, name) && !slices.Contains(alwaysOn, name) {
			notices = append(notices, "there is no admission plugin "+name)
		}
	}
	return notices
}

// runtimeConfig says whether APIs are on. A key is GROUP/VERSION, which may be
// followed by /RESOURCE, or it is api/all, api/ga, api/beta or api/alpha.
type runtimeConfig map[string]bool

func parseRuntimeConfig(items []string) (runtimeConfig, error) {
	apis := runtimeConfig{}
	for _, item := range items {
		key, value, _ := strings.Cut(item, "=")
		on, err := strconv.ParseBool(cmp.Or(strings.TrimSpace(value), "true"))
		if err != nil {
			return nil, fmt.Errorf("--runtime-config: %q must end in =true or =false", item)
		}
		key = strings.TrimSpace(key)
		if core := strings.TrimPrefix(strings.TrimPrefix(key, "api"), "/"); core == "v1" || strings.HasPrefix(core, "v1/") {
			key = core
		}
		apis[key] = on
	}
	return apis, nil
}

// turnsOff goes by the most particular key that fits.
func (apis runtimeConfig) turnsOff(gvr schema.GroupVersionResource) bool {
	version, level := gvr.GroupVersion().String(), "api/ga"
	for _, word := range []string{"alpha", "beta"} {
		if strings.Contains(gvr.Version, word) {
			level = "api/" + word
		}
	}
	for _, key := range []string{version + "/" + gvr.Resource, version, level, "api/all"} {
		if on, said := apis[key]; said {
			return !on
		}
	}
	return false
}

// notices tells of the APIs that are turned on, and that Wherry does not have.
func (apis runtimeConfig) notices() (notices []string) {
	for _, key := range slices.Sorted(maps.Keys(apis)) {
		served := func(k *kinds.Kind) bool {
			return key == k.GroupVersion.String() || key == k.GroupVersion.String()+"/"+k.Plural
		}
		// These two groups have reviews, and no kind that is stored.
		reviews := strings.HasPrefix(key+"/", "authentication.k8s.io/v1/") || strings.HasPrefix(key+"/", "authorization.k8s.io/v1/")
		if apis[key] && key != "api/ga" && !reviews && !slices.ContainsFunc(builtin.All(), served) {
			notices = append(notices, "--runtime-config asks for "+key+", and Wherry serves only the APIs that are on by default")
		}
	}
	return notices
}
