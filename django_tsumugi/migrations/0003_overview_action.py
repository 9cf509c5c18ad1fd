from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("django_tsumugi", "0002_submission")]

    operations = [
        migrations.CreateModel(
            name=name,
            fields=[("id", models.TextField(primary_key=True, serialize=False))],
            options={
                "abstract": False,
                "managed": False,
                "base_manager_name": "objects",
                "default_permissions": (),
                **options,
            },
        )
        for name, options in [("Overview", {"verbose_name_plural": "overview"}), ("Action", {})]
    ]
