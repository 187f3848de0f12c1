// Package tokens issues and checks service-account tokens. A token is good only
// while its account, and the object that it is bound to, exist.
package tokens

import (
	"crypto/ecdsa"
	"crypto/sha256"
	"crypto/subtle"
	"crypto/x509"
	"encoding/base64"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/golang-jwt/jwt/v5"
	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/uuid"
	"k8s.io/apiserver/pkg/authentication/serviceaccount"
	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/client-go/util/keyutil"
	"k8s.io/utils/lru"
	"k8s.io/utils/ptr"

	"github.com/wherry-k8s/wherry/internal/base/clock"
	"github.com/wherry-k8s/wherry/internal/kinds"
	"github.com/wherry-k8s/wherry/internal/kinds/check"
	"github.com/wherry-k8s/wherry/internal/kinds/podspec"
	"github.com/wherry-k8s/wherry/internal/store"
)

// Audience names the API server, as a token's issuer and as its default audience.
const Audience = "https://kubernetes.default.svc.cluster.local"

// leeway is how long a token outlives its expiry, or the deletion of its object.
const leeway = time.Minute

// maxCached is the longest token that the cache takes. Whoever asks for one chooses its audiences, and so its size.
const maxCached = 4 << 10

// Issuer signs and verifies the tokens of one cluster.
type Issuer struct {
	key      *ecdsa.PrivateKey
	keyID    string
	clock    *clock.Clock
	verified *lru.Cache // token to *claims, sparing a signature check per request
}

type claims struct {
	jwt.RegisteredClaims
	Kubernetes struct {
		Namespace      string     `json:"namespace,omitempty"`
		ServiceAccount reference  `json:"serviceaccount"`
		Pod            *reference `json:"pod,omitempty"`
		Secret         *reference `json:"secret,omitempty"`
		Node           *reference `json:"node,omitempty"`
	} `json:"kubernetes.io"`
}

type reference struct {
	Name string    `json:"name"`
	UID  types.UID `json:"uid,omitempty"`
}

// NewIssuer returns an issuer with a P-256 key in PEM.
func NewIssuer(keyPEM []byte, c *clock.Clock) (*Issuer, error) {
	parsed, err := keyutil.ParsePrivateKeyPEM(keyPEM)
	key, ok := parsed.(*ecdsa.PrivateKey)
	if err != nil || !ok {
		return nil, errors.New("the cluster's token key is not an ECDSA key")
	}
	public, err := x509.MarshalPKIXPublicKey(key.Public())
	if err != nil {
		return nil, err
	}
	sum := sha256.Sum256(public)
	return &Issuer{key: key, keyID: base64.RawURLEncoding.EncodeToString(sum[:]), clock: c, verified: lru.New(1024)}, nil
}

// Issue fills in the defaults and the status of a request for an account's token.
func (i *Issuer) Issue(state store.Reader, namespace, name string, req *authenticationv1.TokenRequest) error {
	spec := &req.Spec
	if len(spec.Audiences) == 0 {
		spec.Audiences = []string{Audience}
	}
	seconds := ptr.Deref(spec.ExpirationSeconds, 3600)
	spec.ExpirationSeconds = &seconds
	if errs := check.Run(func(f check.Field) { podspec.ValidateTokenLifetime(f.At("spec.expirationSeconds"), &seconds) }); errs != nil {
		return apierrors.NewInvalid(schema.GroupKind{Group: authenticationv1.GroupName, Kind: "TokenRequest"}, name, errs)
	}
	account := kinds.ServiceAccounts.Get(state, namespace, name)
	if account == nil {
		return apierrors.NewNotFound(corev1.Resource("serviceaccounts"), name)
	}
	now := i.clock.Now()
	c := accountClaims(account)
	c.Audience, c.ID = spec.Audiences, string(uuid.NewUUID())
	c.IssuedAt, c.NotBefore = jwt.NewNumericDate(now), jwt.NewNumericDate(now)
	c.ExpiresAt = jwt.NewNumericDate(now.Add(time.Duration(seconds) * time.Second))
	if spec.BoundObjectRef != nil {
		if err := c.bind(state, spec.BoundObjectRef); err != nil {
			return err
		}
	}
	token, err := i.sign(c)
	req.Status = authenticationv1.TokenRequestStatus{Token: token, ExpirationTimestamp: metav1.NewTime(c.ExpiresAt.Time)}
	return err
}

// ForSecret returns the token that a service-account Secret holds. It does not
// expire, and is good while the Secret holds it.
func (i *Issuer) ForSecret(account *corev1.ServiceAccount, secret *corev1.Secret) (string, error) {
	c := accountClaims(account)
	c.Audience, c.Kubernetes.Secret = []string{Audience}, &reference{secret.Name, secret.UID}
	return i.sign(c)
}

func accountClaims(account *corev1.ServiceAccount) *claims {
	c := &claims{}
	c.Issuer, c.Subject = Audience, serviceaccount.MakeUsername(account.Namespace, account.Name)
	c.Kubernetes.Namespace, c.Kubernetes.ServiceAccount = account.Namespace, reference{account.Name, account.UID}
	return c
}

func (c *claims) bind(state store.Reader, ref *authenticationv1.BoundObjectReference) error {
	k := &c.Kubernetes
	var key store.Key
	var claim **reference
	switch {
	case ref.APIVersion == "v1" && ref.Kind == "Pod":
		key, claim = kinds.Pods.Key(k.Namespace, ref.Name), &k.Pod
	case ref.APIVersion == "v1" && ref.Kind == "Secret":
		key, claim = kinds.Secrets.Key(k.Namespace, ref.Name), &k.Secret
	case ref.APIVersion == "v1" && ref.Kind == "Node":
		key, claim = kinds.Nodes.Key("", ref.Name), &k.Node
	default:
		kind := schema.FromAPIVersionAndKind(ref.APIVersion, ref.Kind)
		return apierrors.NewBadRequest(fmt.Sprintf("cannot bind token to object of type %s", kind))
	}
	obj := state.Get(key)
	if obj == nil {
		return apierrors.NewNotFound(corev1.Resource(key.Resource), ref.Name)
	}
	if ref.UID != "" && ref.UID != obj.GetUID() {
		return apierrors.NewConflict(schema.GroupResource{Resource: ref.Kind}, ref.Name,
			fmt.Errorf("the UID in the bound object reference (%s) does not match the UID in record. "+
				"The object might have been deleted and then recreated", ref.UID))
	}
	ref.UID, *claim = obj.GetUID(), &reference{ref.Name, obj.GetUID()}

	if pod, ok := obj.(*corev1.Pod); ok {
		if pod.Spec.ServiceAccountName != k.ServiceAccount.Name {
			return apierrors.NewBadRequest(fmt.Sprintf(
				"cannot bind token for serviceaccount %q to pod running with different serviceaccount name.", k.ServiceAccount.Name))
		}
		if node := kinds.Nodes.Get(state, "", pod.Spec.NodeName); node != nil {
			k.Node = &reference{node.Name, node.UID}
		}
	}
	return nil
}

func (i *Issuer) sign(c *claims) (string, error) {
	token := jwt.NewWithClaims(jwt.SigningMethodES256, c)
	token.Header["kid"] = i.keyID
	return token.SignedString(i.key)
}

// Verify returns whom a token names, and those of audiences that it is meant for.
// No audiences means the API server.
func (i *Issuer) Verify(state store.Reader, token string, audiences []string) (user.Info, []string, error) {
	c, err := i.parse(token)
	if err != nil {
		return nil, nil, err
	}
	k, cutoff := &c.Kubernetes, i.clock.Now().Add(-leeway)
	if c.ExpiresAt != nil && c.ExpiresAt.Before(cutoff) {
		return nil, nil, errors.New("service account token has expired")
	}
	if len(audiences) == 0 {
		audiences = []string{Audience}
	}
	shared := slices.DeleteFunc(slices.Clone(audiences), func(a string) bool { return !slices.Contains(c.Audience, a) })
	if len(shared) == 0 {
		return nil, nil, fmt.Errorf("token audiences %q is invalid for the target audiences %q", c.Audience, audiences)
	}

	lives := func(resource, namespace string, ref *reference) bool {
		if ref == nil {
			return true
		}
		obj := state.Get(store.Key{Resource: resource, Namespace: namespace, Name: ref.Name})
		return obj != nil && obj.GetUID() == ref.UID && (obj.GetDeletionTimestamp() == nil || obj.GetDeletionTimestamp().After(cutoff))
	}
	valid := lives(kinds.ServiceAccounts.Resource(), k.Namespace, &k.ServiceAccount) &&
		lives(kinds.Pods.Resource(), k.Namespace, k.Pod) &&
		lives(kinds.Secrets.Resource(), k.Namespace, k.Secret) &&
		(k.Pod != nil || lives(kinds.Nodes.Resource(), "", k.Node)) // a pod's node is named for information only
	if valid && c.ExpiresAt == nil {
		held := kinds.Secrets.Get(state, k.Namespace, k.Secret.Name).Data[corev1.ServiceAccountTokenKey]
		valid = subtle.ConstantTimeCompare(held, []byte(token)) == 1
	}
	if !valid {
		return nil, nil, errors.New("service account token has been invalidated")
	}
	return c.user(), shared, nil
}

func (i *Issuer) parse(token string) (*claims, error) {
	if c, ok := i.verified.Get(token); ok {
		return c.(*claims), nil
	}
	c := &claims{}
	publicKey := func(*jwt.Token) (any, error) { return i.key.Public(), nil }
	_, err := jwt.ParseWithClaims(token, c, publicKey, jwt.WithValidMethods([]string{"ES256"}), jwt.WithoutClaimsValidation())
	if err != nil {
		return nil, errors.New("invalid bearer token")
	}
	if len(token) <= maxCached {
		i.verified.Add(token, c)
	}
	return c, nil
}

func (c *claims) user() user.Info {
	k := &c.Kubernetes
	info := serviceaccount.ServiceAccountInfo{Namespace: k.Namespace, Name: k.ServiceAccount.Name, UID: string(k.ServiceAccount.UID)}
	if c.ID != "" {
		info.CredentialID = "JTI=" + c.ID
	}
	if k.Pod != nil {
		info.PodName, info.PodUID = k.Pod.Name, string(k.Pod.UID)
	}
	if k.Node != nil {
		info.NodeName, info.NodeUID = k.Node.Name, string(k.Node.UID)
	}
	u := info.UserInfo()
	return &user.DefaultInfo{Name: u.GetName(), UID: u.GetUID(), Groups: append(u.GetGroups(), user.AllAuthenticated), Extra: u.GetExtra()}
}

// PublicKey is a JSON Web Key.
type PublicKey struct {
	Use       string `json:"use"`
	Type      string `json:"kty"`
	ID        string `json:"kid"`
	Curve     string `json:"crv"`
	Algorithm string `json:"alg"`
	X         string `json:"x"`
	Y         string `json:"y"`
}

// PublicKey returns the key with which others can verify tokens.
func (i *Issuer) PublicKey() (PublicKey, error) {
	point, err := i.key.PublicKey.Bytes() // 0x04, x, y
	if err != nil {
		return PublicKey{}, err
	}
	encode := base64.RawURLEncoding.EncodeToString
	return PublicKey{
		Use: "sig", Type: "EC", ID: i.keyID, Curve: "P-256", Algorithm: "ES256", X: encode(point[1:33]), Y: encode(point[33:]),
	}, nil
}
