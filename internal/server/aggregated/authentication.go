package aggregated

import (
	"maps"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apiserver/pkg/authentication/user"

	"github.com/wherry-k8s/wherry/internal/controller"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/store"
)

// clientName is the common name of the front proxy's certificate.
const clientName = "front-proxy-client"

// Authentication returns the ConfigMap from which extension servers learn whom to believe.
// The arguments are the certificates of the cluster's authority and of the front proxy's.
func Authentication(clientCA, frontProxyCA []byte) *corev1.ConfigMap {
	return &corev1.ConfigMap{
		ObjectMeta: metav1.ObjectMeta{Namespace: metav1.NamespaceSystem, Name: "extension-apiserver-authentication"},
		Data: map[string]string{
			"client-ca-file":                     string(clientCA),
			"requestheader-client-ca-file":       string(frontProxyCA),
			"requestheader-allowed-names":        `["` + clientName + `"]`,
			"requestheader-username-headers":     `["X-Remote-User"]`,
			"requestheader-uid-headers":          `["X-Remote-Uid"]`,
			"requestheader-group-headers":        `["X-Remote-Group"]`,
			"requestheader-extra-headers-prefix": `["X-Remote-Extra-"]`,
		},
	}
}

// KeepAuthentication returns the controller that restores what that ConfigMap lacks, as one
// from an earlier release does. A bundle that has further certificates is left as it is.
func KeepAuthentication(wanted *corev1.ConfigMap) controller.Controller {
	key := kinds.ConfigMaps.KeyOf(wanted)
	return controller.Controller{
		Name: "extension-authentication", Required: true, User: user.APIServerUser, Manager: "kube-apiserver",
		Watches: []controller.Watch{controller.Only(key)},
		Plan: func(state controller.State, _ store.Key) []controller.Action {
			stored := kinds.ConfigMaps.Get(state, key.Namespace, key.Name)
			if stored == nil {
				return []controller.Action{controller.Create(wanted.DeepCopy())}
			}
			data := map[string]string{}
			maps.Copy(data, stored.Data)
			for name, value := range wanted.Data {
				if !strings.Contains(data[name], value) {
					data[name] = value
				}
			}
			if maps.Equal(data, stored.Data) {
				return nil
			}
			return []controller.Action{controller.Update(stored, func(m *corev1.ConfigMap) { m.Data = data })}
		},
	}
}
