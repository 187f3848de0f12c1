package podspec

import (
	"strings"
	"unicode"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/wherry-k8s/wherry/internal/kinds/check"
)

// validateOS checks that a pod that names its operating system uses nothing of the other.
func (p pod) validateOS(spec check.Field) {
	if p.OS == nil {
		return
	}
	sc := ptr.Deref(p.SecurityContext, corev1.PodSecurityContext{})
	switch p.OS.Name {
	case corev1.Linux:
		const why = "windows options cannot be set for a linux pod"
		spec.ForbidIf("securityContext.windowsOptions", sc.WindowsOptions != nil, why)
		for f, c := range containerFields(spec, p.PodSpec) {
			f.ForbidIf("securityContext.windowsOptions", c.SecurityContext != nil && c.SecurityContext.WindowsOptions != nil, why)
		}
	case corev1.Windows:
		p.validateWindows(spec, &sc)
	case "":
		spec.At("os.name").Required("")
	default:
		spec.At("os").NotSupported(p.OS.Name, "linux", "windows")
	}
}

func (p pod) validateWindows(spec check.Field, sc *corev1.PodSecurityContext) {
	const why = "cannot be set for a windows pod"
	spec.ForbidIf("hostUsers", p.HostUsers != nil, why)
	spec.ForbidIf("hostPID", p.HostPID, why)
	spec.ForbidIf("hostIPC", p.HostIPC, why)
	spec.ForbidIf("shareProcessNamespace", p.ShareProcessNamespace != nil, why)
	f := spec.At("securityContext")
	f.ForbidIf("appArmorProfile", sc.AppArmorProfile != nil, why)
	f.ForbidIf("seLinuxOptions", sc.SELinuxOptions != nil, why)
	f.ForbidIf("seccompProfile", sc.SeccompProfile != nil, why)
	f.ForbidIf("fsGroup", sc.FSGroup != nil, why)
	f.ForbidIf("fsGroupChangePolicy", sc.FSGroupChangePolicy != nil, why)
	f.ForbidIf("sysctls", len(sc.Sysctls) > 0, why)
	f.ForbidIf("runAsUser", sc.RunAsUser != nil, why)
	f.ForbidIf("runAsGroup", sc.RunAsGroup != nil, why)
	f.ForbidIf("supplementalGroups", sc.SupplementalGroups != nil, why)
	f.ForbidIf("supplementalGroupsPolicy", sc.SupplementalGroupsPolicy != nil, why)
	f.ForbidIf("seLinuxChangePolicy", sc.SELinuxChangePolicy != nil, why)
	for f, c := range containerFields(spec, p.PodSpec) {
		f, sc := f.At("securityContext"), ptr.Deref(c.SecurityContext, corev1.SecurityContext{})
		f.ForbidIf("appArmorProfile", sc.AppArmorProfile != nil, why)
		f.ForbidIf("seLinuxOptions", sc.SELinuxOptions != nil, why)
		f.ForbidIf("seccompProfile", sc.SeccompProfile != nil, why)
		f.ForbidIf("capabilities", sc.Capabilities != nil, why)
		f.ForbidIf("readOnlyRootFilesystem", sc.ReadOnlyRootFilesystem != nil, why)
		f.ForbidIf("privileged", sc.Privileged != nil, why)
		f.ForbidIf("allowPrivilegeEscalation", sc.AllowPrivilegeEscalation != nil, why)
		f.ForbidIf("procMount", sc.ProcMount != nil, why)
		f.ForbidIf("runAsUser", sc.RunAsUser != nil, why)
		f.ForbidIf("runAsGroup", sc.RunAsGroup != nil, why)
	}
}

func validateWindowsOptions(f check.Field, o *corev1.WindowsSecurityContextOptions) {
	if o == nil {
		return
	}
	f.At("gmsaCredentialSpecName").IfSet(o.GMSACredentialSpecName, check.DNSSubdomain)
	switch spec := o.GMSACredentialSpec; {
	case spec == nil:
	case *spec == "":
		f.At("gmsaCredentialSpec").Invalid("", "gmsaCredentialSpec cannot be an empty string")
	case len(*spec) > 64<<10:
		f.At("gmsaCredentialSpec").Invalid("", "gmsaCredentialSpec size must be under 64 KiB")
	}
	f.At("runAsUserName").IfSet(o.RunAsUserName, windowsUser)
}

// windowsUser is the rule for USER or DOMAIN\USER.
func windowsUser(s string) (msgs []string) {
	domain, user, qualified := strings.Cut(s, `\`)
	if !qualified {
		domain, user = "", s
	}
	switch {
	case s == "":
		return []string{"runAsUserName cannot be an empty string"}
	case strings.ContainsFunc(s, unicode.IsControl):
		return []string{"runAsUserName cannot contain control characters"}
	case strings.Contains(user, `\`):
		return []string{"runAsUserName cannot contain more than one backslash"}
	}
	if len(domain) >= 256 {
		msgs = append(msgs, "runAsUserName's Domain length must be under 256 characters")
	}
	netBIOS := len(domain) <= 15 && !strings.ContainsAny(domain, `/:*?"<>|`) && !strings.HasPrefix(domain, ".")
	if !netBIOS && len(check.DNSSubdomain(strings.ToLower(domain))) > 0 {
		msgs = append(msgs, "runAsUserName's Domain doesn't match the NetBios nor the DNS format")
	}
	switch {
	case user == "":
		msgs = append(msgs, "runAsUserName's User cannot be empty")
	case len(user) > 104:
		msgs = append(msgs, "runAsUserName's User length must not be longer than 104 characters")
	case strings.Trim(user, ". ") == "":
		msgs = append(msgs, "runAsUserName's User cannot contain only periods or spaces")
	}
	if strings.ContainsAny(user, `"/:;|=,+*?<>@[]`) {
		msgs = append(msgs, `runAsUserName's User cannot contain the following characters: "/\:;|=,+*?<>@[]`)
	}
	return msgs
}

// validateHostProcess checks that all of a pod's containers are Windows host processes, or none.
func (p pod) validateHostProcess(spec check.Field) {
	var whole *bool
	if o := p.SecurityContext.WindowsOptions; o != nil {
		whole = o.HostProcess
	}
	var some, others bool
	for f, c := range containerFields(spec, p.PodSpec) {
		own := whole
		if sc := c.SecurityContext; sc != nil && sc.WindowsOptions != nil && sc.WindowsOptions.HostProcess != nil {
			own = sc.WindowsOptions.HostProcess
		}
		if whole != nil && *own != *whole {
			f.At("securityContext.windowsOptions.hostProcess").Invalidf(*own,
				"pod hostProcess value must be identical if both are specified, was %v", *whole)
		}
		some, others = some || ptr.Deref(own, false), others || !ptr.Deref(own, false)
	}
	if some && others {
		spec.Invalid("", "If pod contains any hostProcess containers then all containers must be HostProcess containers")
	}
	if some && !p.HostNetwork {
		spec.At("hostNetwork").Invalid(false, "hostNetwork must be true if pod contains any hostProcess containers")
	}
}
