package objects

import (
	"fmt"
	"regexp"

	corev1 "k8s.io/api/core/v1"
)

// VolumeImage names the image of a volume, in the message of a container that waits for it.
func VolumeImage(image, volume string) string {
	return fmt.Sprintf("image %q of volume %q", image, volume)
}

// AwaitedImage returns the image that a container cannot get: that of a volume if its message names one, or else its own.
func AwaitedImage(waiting *corev1.ContainerStateWaiting, own string) string {
	if match := regexp.MustCompile(`image "([^"]+)" of volume "`).FindStringSubmatch(waiting.Message); match != nil {
		return match[1]
	}
	return own
}
