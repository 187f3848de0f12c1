//go:build envtest

package main

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/envtest"
)

// These tests are of Wherry as envtest's server.

type warnings []string

func (w *warnings) HandleWarningHeaderWithContext(_ context.Context, _ int, _, text string) {
	*w = append(*w, text)
}

func startWith(t *testing.T, flags map[string]string) (*envtest.Environment, *rest.Config) {
	env := &envtest.Environment{ControlPlaneStartTimeout: 2 * time.Minute}
	for name, value := range flags {
		env.ControlPlane.GetAPIServer().Configure().Append(name, value)
	}
	config, err := env.Start()
	must(t, err)
	t.Cleanup(func() { must(t, env.Stop()) })
	return env, config
}

func expectError(t *testing.T, err error, want string) {
	t.Helper()
	if !strings.Contains(fmt.Sprint(err), want) {
		t.Errorf("got %v, want %q", err, want)
	}
}

func TestEnvtestsFlagsAreHonouredOrToldOf(t *testing.T) {
	env, config := startWith(t, map[string]string{
		"enable-admission-plugins": "OwnerReferencesPermissionEnforcement,AlwaysPullImages",
		"runtime-config":           "policy/v1=false,batch/v1/cronjobs=false", "feature-gates": "Some=true", "v": "4",
	})
	var told warnings
	config.WarningHandlerWithContext = &told
	admin, ctx := kubernetes.NewForConfigOrDie(config), t.Context()
	_, lists, err := admin.ServerGroupsAndResources()
	if served := fmt.Sprint(lists); err != nil || !strings.Contains(served, "Name:jobs,") ||
		strings.Contains(served, "cronjobs") || strings.Contains(served, "GroupVersion:policy/v1") {
		t.Errorf("%v, and the APIs are %s", err, served)
	}
	_, err = admin.BatchV1().CronJobs("default").List(ctx, metav1.ListOptions{})
	expectError(t, err, "could not find the requested resource")

	meta := metav1.ObjectMeta{Name: "writer"}
	rules := []rbacv1.PolicyRule{{APIGroups: []string{""}, Resources: []string{"configmaps"}, Verbs: []string{"create", "update"}}}
	role, err := admin.RbacV1().Roles("default").Create(ctx, &rbacv1.Role{ObjectMeta: meta, Rules: rules}, metav1.CreateOptions{})
	must(t, err)
	if len(told) != 2 || !strings.Contains(told[0], "no admission plugin AlwaysPullImages") ||
		!strings.Contains(told[1], "--feature-gates") {
		t.Errorf("the warnings are %q", told)
	}
	_, err = admin.RbacV1().RoleBindings("default").Create(ctx, &rbacv1.RoleBinding{
		ObjectMeta: meta, RoleRef: rbacv1.RoleRef{Kind: "Role", Name: role.Name},
		Subjects: []rbacv1.Subject{{Kind: "User", Name: "writer"}},
	}, metav1.CreateOptions{})
	must(t, err)
	user, err := env.AddUser(envtest.User{Name: "writer"}, nil)
	must(t, err)
	maps := kubernetes.NewForConfigOrDie(user.Config()).CoreV1().ConfigMaps("default")

	meta.OwnerReferences = []metav1.OwnerReference{*metav1.NewControllerRef(role, rbacv1.SchemeGroupVersion.WithKind("Role"))}
	owned := &corev1.ConfigMap{ObjectMeta: meta}
	_, err = maps.Create(ctx, owned, metav1.CreateOptions{})
	expectError(t, err, "refers to a resource you can't set finalizers on")
	owned.OwnerReferences[0].BlockOwnerDeletion = nil
	owned, err = maps.Create(ctx, owned, metav1.CreateOptions{})
	must(t, err)
	owned.OwnerReferences = nil
	_, err = maps.Update(ctx, owned, metav1.UpdateOptions{})
	expectError(t, err, "cannot set an ownerRef on a resource you can't delete")
}

func TestEnvtestSaysWhyItCannotStart(t *testing.T) {
	t.Setenv("WHERRY_CONTROLLERS", "deploymnet")
	env := &envtest.Environment{CRDDirectoryPaths: []string{"config"}, ControlPlaneStartTimeout: 2 * time.Minute}
	_, err := env.Start()
	expectError(t, err, `WHERRY_CONTROLLERS: there is no controller "deploymnet"`)
	must(t, env.Stop())
}
