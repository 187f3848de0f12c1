package hosts

import (
	"testing"

	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/wherry-k8s/wherry/internal/names"
)

func FuzzOrder(f *testing.F) {
	for _, seed := range []string{"", "a.test=1,*.test=2", "a=0,a=x,=,b=99999999999"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		read := func(text string) Order {
			return OrderOf(&networkingv1.Ingress{ObjectMeta: metav1.ObjectMeta{Annotations: map[string]string{names.HostOrder: text}}})
		}
		order := read(text)
		again := read(order.String())
		for host, place := range order {
			if again[host] != place || place+1 == 0 {
				t.Errorf("%q has the place %d, and then %d", host, place, again[host])
			}
		}
	})
}
