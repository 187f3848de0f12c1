// Operator is an ordinary controller-runtime operator, here to show how one is
// tested on Wherry. For each Site it runs a Job once, and a Deployment, and it lists
// the Sites of a namespace in a ConfigMap.
package main

import (
	"errors"
	"log"
	"log/slog"
	"time"

	"github.com/go-logr/logr"
	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/workqueue"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/controller"
)

func main() {
	ctrl.SetLogger(logr.FromSlogHandler(slog.Default().Handler()))
	manager, err := newManager(ctrl.GetConfigOrDie(), ctrl.Options{}, noBug)
	if err == nil {
		err = addWebhooks(manager)
	}
	if err == nil {
		err = manager.Start(ctrl.SetupSignalHandler())
	}
	if err != nil {
		log.Fatal(err)
	}
}

func newManager(config *rest.Config, options ctrl.Options, planted bug) (ctrl.Manager, error) {
	version := schema.GroupVersion{Group: "example.com", Version: "v1"}
	options.Scheme = runtime.NewScheme()
	options.Scheme.AddKnownTypes(version, &Site{}, &SiteList{})
	metav1.AddToGroupVersion(options.Scheme, version)
	if err := errors.Join(
		appsv1.AddToScheme(options.Scheme), batchv1.AddToScheme(options.Scheme), corev1.AddToScheme(options.Scheme),
	); err != nil {
		return nil, err
	}
	manager, err := ctrl.NewManager(config, options)
	if err != nil {
		return nil, err
	}
	r := reconciler{manager.GetClient(), manager.GetAPIReader(), planted}
	// By default the wait between failures grows to a quarter of an hour, which is longer than a test waits.
	retries := workqueue.NewTypedItemExponentialFailureRateLimiter[ctrl.Request](5*time.Millisecond, 5*time.Second)
	return manager, ctrl.NewControllerManagedBy(manager).WithOptions(controller.Options{RateLimiter: retries}).
		For(&Site{}).Owns(&appsv1.Deployment{}).Owns(&batchv1.Job{}).Complete(r)
}

func addWebhooks(manager ctrl.Manager) error {
	return ctrl.NewWebhookManagedBy(manager, &Site{}).WithDefaulter(hooks{}).WithValidator(hooks{}).Complete()
}
