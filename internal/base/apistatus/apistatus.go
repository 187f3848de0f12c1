// Package apistatus makes errors of the Kubernetes API whose message is the caller's alone.
// Most of apimachinery's constructors add words of their own, and many codes have none.
package apistatus

import (
	"fmt"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// Errorf returns an error with an HTTP status code. If the reason is empty, clients go by the code.
func Errorf(code int32, reason metav1.StatusReason, format string, args ...any) error {
	return &apierrors.StatusError{ErrStatus: metav1.Status{
		Status: metav1.StatusFailure, Code: code, Reason: reason, Message: fmt.Sprintf(format, args...),
	}}
}

// CredentialRefused is what a command says of a 401, for which servers give no reason.
func CredentialRefused() error {
	return apierrors.NewUnauthorized("the server refuses the kubeconfig's credential: it may have expired, or been revoked")
}
