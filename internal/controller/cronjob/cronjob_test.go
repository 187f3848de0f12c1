package cronjob

import (
	"testing"
	"time"

	batchv1 "k8s.io/api/batch/v1"
)

// FuzzSchedule checks that the run that is due is the last of those that were missed, and that the next is still to come.
func FuzzSchedule(f *testing.F) {
	for _, text := range []string{"* * * * *", "30 2 * * 1", "0 0 29 2 *", "0 0 30 2 *", "@every 7s", "@yearly", "TZ=", "1-"} {
		f.Add(text, uint32(45))
		f.Add(text, uint32(200_000_000))
	}
	f.Fuzz(func(t *testing.T, text string, seconds uint32) {
		schedule, err := parse(&batchv1.CronJob{Spec: batchv1.CronJobSpec{Schedule: text, TimeZone: new("UTC")}})
		if err != nil {
			return
		}
		now := time.Date(2030, 6, 15, 12, 0, 30, 0, time.UTC)
		since := now.Add(-time.Duration(seconds) * time.Second)
		due, next := around(schedule, since, now)
		passed := func(at time.Time) bool { return !at.IsZero() && !at.After(now) }
		if due.IsZero() && passed(schedule.Next(since)) {
			t.Errorf("%q missed %s, and nothing is due", text, schedule.Next(since))
		}
		if passed(next) || !due.IsZero() && (!due.After(since) || !passed(due) || passed(schedule.Next(due))) {
			t.Errorf("%q from %s to %s has %s due, and %s next", text, since, now, due, next)
		}
	})
}
