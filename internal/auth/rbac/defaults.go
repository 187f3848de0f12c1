package rbac

import (
	"slices"
	"strings"

	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apiserver/pkg/authentication/serviceaccount"
	"k8s.io/apiserver/pkg/authentication/user"

	"github.com/wherry-k8s/wherry/internal/base/imageapi"
	"github.com/wherry-k8s/wherry/internal/kinds"
)

const (
	read  = "get list watch"
	write = "create delete deletecollection patch update"

	aggregateTo = "rbac.authorization.k8s.io/aggregate-to-"
)

func rule(verbs, group, resources string) rbacv1.PolicyRule {
	return rbacv1.PolicyRule{Verbs: strings.Fields(verbs), APIGroups: []string{group}, Resources: strings.Fields(resources)}
}

func urls(paths string) rbacv1.PolicyRule {
	return rbacv1.PolicyRule{Verbs: []string{"get"}, NonResourceURLs: strings.Fields(paths)}
}

func everything() []rbacv1.PolicyRule {
	return []rbacv1.PolicyRule{rule("*", "*", "*"), {Verbs: []string{"*"}, NonResourceURLs: []string{"*"}}}
}

func viewRules() []rbacv1.PolicyRule {
	return []rbacv1.PolicyRule{
		rule(read, "", `bindings configmaps endpoints events limitranges namespaces namespaces/status
			persistentvolumeclaims persistentvolumeclaims/status pods pods/log pods/status
			replicationcontrollers replicationcontrollers/scale replicationcontrollers/status
			resourcequotas resourcequotas/status serviceaccounts services services/status`),
		rule(read, "apps", `controllerrevisions daemonsets daemonsets/status deployments deployments/scale deployments/status
			replicasets replicasets/scale replicasets/status statefulsets statefulsets/scale statefulsets/status`),
		rule(read, "autoscaling", "horizontalpodautoscalers horizontalpodautoscalers/status"),
		rule(read, "batch", "cronjobs cronjobs/status jobs jobs/status"),
		rule(read, "discovery.k8s.io", "endpointslices"),
		rule(read, "events.k8s.io", "events"),
		rule(read, "metrics.k8s.io", "pods nodes"),
		rule(read, "networking.k8s.io", "ingresses ingresses/status networkpolicies"),
		rule(read, "policy", "poddisruptionbudgets poddisruptionbudgets/status"),
		rule(read, "resource.k8s.io", "resourceclaims resourceclaims/status resourceclaimtemplates"),
	}
}

func editRules() []rbacv1.PolicyRule {
	return []rbacv1.PolicyRule{
		rule(read+" "+write, "", "pods/attach pods/exec pods/portforward pods/proxy secrets services/proxy"),
		rule(write, "", `configmaps events persistentvolumeclaims pods replicationcontrollers
			replicationcontrollers/scale serviceaccounts services`),
		rule("create", "", "pods/eviction serviceaccounts/token"),
		rule("impersonate", "", "serviceaccounts"),
		rule(write, "apps", "daemonsets deployments deployments/scale replicasets replicasets/scale statefulsets statefulsets/scale"),
		rule(write, "autoscaling", "horizontalpodautoscalers"),
		rule(write, "batch", "cronjobs jobs"),
		rule(read+" "+write, "coordination.k8s.io", "leases"),
		rule(write, "events.k8s.io", "events"),
		rule(write, "networking.k8s.io", "ingresses networkpolicies"),
		rule(write, "policy", "poddisruptionbudgets"),
		rule(write, "resource.k8s.io", "resourceclaims resourceclaimtemplates"),
	}
}

func adminRules() []rbacv1.PolicyRule {
	return []rbacv1.PolicyRule{
		rule("create", "authorization.k8s.io", "localsubjectaccessreviews"),
		rule(read+" "+write, rbacv1.GroupName, "rolebindings roles"),
	}
}

// Defaults returns the roles and bindings that every cluster has.
func Defaults() (objects []kinds.Object) {
	// role adds a ClusterRole, and its binding if there are groups to bind.
	role := func(name string, rules []rbacv1.PolicyRule, groups ...string) *rbacv1.ClusterRole {
		r := &rbacv1.ClusterRole{ObjectMeta: defaultMeta(name), Rules: rules}
		objects = append(objects, r)
		if len(groups) > 0 {
			b := &rbacv1.ClusterRoleBinding{ObjectMeta: defaultMeta(name), RoleRef: rbacv1.RoleRef{Kind: "ClusterRole", Name: name}}
			for _, group := range groups {
				b.Subjects = append(b.Subjects, rbacv1.Subject{Kind: rbacv1.GroupKind, Name: group})
			}
			objects = append(objects, b)
		}
		return r
	}
	rules := func(r ...rbacv1.PolicyRule) []rbacv1.PolicyRule { return r }
	const public = "/healthz /livez /readyz /version /version/"

	role("cluster-admin", everything(), user.SystemPrivilegedGroup)
	role("system:public-info-viewer", rules(urls(public)), user.AllAuthenticated, user.AllUnauthenticated)
	role("system:discovery", rules(urls(public+" /api /api/* /apis /apis/* /openapi /openapi/*")), user.AllAuthenticated)
	role("system:monitoring", rules(urls("/healthz /healthz/* /livez /livez/* /metrics /readyz /readyz/*")), user.MonitoringGroup)
	role("system:service-account-issuer-discovery",
		rules(urls("/.well-known/openid-configuration /.well-known/openid-configuration/ /openid/v1/jwks /openid/v1/jwks/")),
		serviceaccount.AllServiceAccountsGroup)
	role("system:basic-user", rules(
		rule("create", "authorization.k8s.io", "selfsubjectaccessreviews selfsubjectrulesreviews"),
		rule("create", "authentication.k8s.io", "selfsubjectreviews"),
	), user.AllAuthenticated)
	role("system:auth-delegator", rules(
		rule("create", "authentication.k8s.io", "tokenreviews"),
		rule("create", "authorization.k8s.io", "subjectaccessreviews"),
	))

	role(imageapi.PusherRole, rules(rule("create list", imageapi.Group, imageapi.Resource)))

	// Each level gathers the one below it and its own part. The rules are filled in
	// here as aggregation would, so that they hold with no controller running.
	var gathered []rbacv1.PolicyRule
	for _, level := range []struct {
		name, above string
		rules       []rbacv1.PolicyRule
	}{{"view", "edit", viewRules()}, {"edit", "admin", editRules()}, {"admin", "", adminRules()}} {
		role("system:aggregate-to-"+level.name, level.rules).Labels[aggregateTo+level.name] = "true"
		gathered = slices.Concat(gathered, level.rules)
		r := role(level.name, gathered)
		r.AggregationRule = &rbacv1.AggregationRule{
			ClusterRoleSelectors: []metav1.LabelSelector{{MatchLabels: map[string]string{aggregateTo + level.name: "true"}}},
		}
		if level.above != "" {
			r.Labels[aggregateTo+level.above] = "true"
		}
	}

	// Admission holds controllers to the same rules against escalation as anyone.
	forController := func(account string, r rbacv1.PolicyRule) {
		name := role("system:controller:"+account, rules(r)).Name
		objects = append(objects, &rbacv1.ClusterRoleBinding{
			ObjectMeta: defaultMeta(name),
			RoleRef:    rbacv1.RoleRef{Kind: "ClusterRole", Name: name},
			Subjects:   []rbacv1.Subject{{Kind: rbacv1.ServiceAccountKind, Namespace: metav1.NamespaceSystem, Name: account}},
		})
	}
	forController("clusterrole-aggregation-controller", rule("escalate", rbacv1.GroupName, "clusterroles"))
	signing := rule("sign", "certificates.k8s.io", "signers")
	signing.ResourceNames = []string{"kubernetes.io/*"}
	forController("certificate-controller", signing)
	metrics := rule("get list", "custom.metrics.k8s.io", "*") // which adapters ask about
	metrics.APIGroups = append(metrics.APIGroups, "external.metrics.k8s.io")
	forController("horizontal-pod-autoscaler", metrics)

	reader := &rbacv1.Role{
		ObjectMeta: defaultMeta("extension-apiserver-authentication-reader"),
		Rules:      rules(rule(read, "", "configmaps")),
	}
	reader.Namespace, reader.Rules[0].ResourceNames = metav1.NamespaceSystem, []string{"extension-apiserver-authentication"}
	return append(objects, reader)
}

func defaultMeta(name string) metav1.ObjectMeta {
	return metav1.ObjectMeta{
		Name:        name,
		Labels:      map[string]string{"kubernetes.io/bootstrapping": "rbac-defaults"},
		Annotations: map[string]string{rbacv1.AutoUpdateAnnotationKey: "true"},
	}
}
